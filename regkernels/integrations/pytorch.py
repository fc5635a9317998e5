"""Transforms for the layers of `torch.nn`."""

from .._patching.transforms import ModuleTransform, register_transforms
from ..nn.dropout import Dropout, Dropout1d, Dropout2d, Dropout3d
from ..nn.noise import AlphaDropout, FeatureAlphaDropout
from .layers import register_layers


def _create_report_only_transform(reason: str) -> ModuleTransform:
    """For a layer that applies dropout itself, at the rate in its `dropout` attribute."""
    return ModuleTransform(None, lambda *_: reason, lambda module: bool(module.dropout))


register_layers(
    {
        "torch.nn.modules.dropout.Dropout": Dropout,
        "torch.nn.modules.dropout.Dropout1d": Dropout1d,
        "torch.nn.modules.dropout.Dropout2d": Dropout2d,
        "torch.nn.modules.dropout.Dropout3d": Dropout3d,
        "torch.nn.modules.dropout.AlphaDropout": AlphaDropout,
        "torch.nn.modules.dropout.FeatureAlphaDropout": FeatureAlphaDropout,
    }
)
register_transforms(
    {
        "torch.nn.modules.activation.MultiheadAttention": _create_report_only_transform(
            "its dropout is a function call, which rk.enable() replaces"
        ),
        "torch.nn.modules.rnn.RNNBase": _create_report_only_transform(
            "its dropout runs inside PyTorch's RNN kernel"
        ),
    }
)
