"""Makes other libraries' layers and blocks run regkernels ops, and undoes that."""

from collections.abc import Callable

from .._patching.overrides import Model, check_model, is_converted
from .._patching.transforms import Conversion, apply_transform, revert_transform
from ..nn.base import DropLayer
from ..nn.scheduled_rate import unschedule_rates
from .block_fusion import BlockFuser, revert_fusion


def convert(
    model: Model,
    *,
    report: Callable[[Conversion], object] | None = None,
    skip_dropped: bool = False,
) -> Model:
    """Makes a model's dropout, DropBlock and stochastic depth layers use fused kernels, in place.

    The distribution of each layer, the state dict and all outputs in eval mode are unchanged.
    `report` is called with a `Conversion` for each module that is converted or skipped.

    In any module whose `forward` applies dropout after an activation, or before a residual add and
    possibly a layer norm, those operations run as one kernel in eager training.

    peft's LoRA layers use `rk.dropout_linear`, so call `convert` after `get_peft_model`.

    With `skip_dropped`, a block whose `forward` has `residual + drop_path(branch(residual))`, as in
    the ViT, ConvNeXt, Swin and DINO families, computes the branch only for the samples that
    stochastic depth keeps, as `rk.nn.StochasticResidual` does. Each sample's drop rate and scale
    are unchanged. A block in which one sample's output might depend on other samples is not
    converted.

    >>> model = rk.convert(torch.nn.Sequential(torch.nn.Dropout()), report=print)
    0 (Dropout): converted
    """
    check_model(model)
    modules = dict(model.named_modules())
    conversions = [apply_transform(name, module, skip_dropped) for name, module in modules.items()]
    # Blocks come second, because they are recognized by their converted dropout layers.
    fuser = BlockFuser()
    for (name, module), conversion in zip(modules.items(), conversions, strict=True):
        fusion = fuser.fuse_module(name, module)
        if conversion and fusion and fusion.left_because is not None:
            fusion = None
        for entry in conversion, fusion:
            if entry and report:
                report(entry)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and restores the rates that a `RateScheduler` controls.

    Layers that were constructed from `rk.nn` are unchanged.

    >>> type(rk.revert(rk.convert(torch.nn.Dropout()))) is torch.nn.Dropout
    True
    """
    check_model(model)
    for module in model.modules():
        if is_converted(module) or not isinstance(module, DropLayer):
            unschedule_rates(module)
            revert_transform(module)
            revert_fusion(module)
    return model
