"""Monte Carlo dropout."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence

import torch

from .._patching.overrides import Model, check_model
from .._utils.checks import check_integer
from .attention_wrappers import ATTENTION
from .call_inspection import Arguments
from .dropout_calls import DropoutCall, DropoutMode, is_drop_layer
from .fixed_masks import fix_masks
from .flag_selection import FlagSelector, is_replaying
from .function_patching import Function
from .module_calls import ModuleCall, ModuleTag, get_running_calls, track_modules
from .shared_context import SharedContext


class _DropoutDetector(DropoutMode):
    """Observes the model's calls until one of them applies dropout."""

    def __init__(self, selector: FlagSelector) -> None:
        super().__init__()
        self.selector = selector
        self.has_run = self.has_dropped = False

    def observe_call(self, call: ModuleCall) -> None:
        if is_replaying():
            return
        self.selector.save_arguments(call)
        self.has_run = True
        if not self.has_dropped and len(get_running_calls()) == 1:
            call.enter_mode(self)

    def handle_call(
        self, func: Function, args: Sequence[object], kwargs: Arguments, dropout: DropoutCall | None
    ) -> object:
        if dropout and dropout.is_active and not is_replaying():
            self.has_dropped = True
        return func(*args, **kwargs)


def _warn_of_scripted_dropout(module: torch.jit.ScriptModule) -> None:
    code = module.code if hasattr(module, "forward") else ""
    if "self.training" in code and re.search(rf"functional\.[\w.]*dropout|{ATTENTION}", code):
        warnings.warn(
            "mc_dropout cannot activate functional dropout in the scripted module"
            f" {module.original_name}; pass the module that it was scripted from",
            RuntimeWarning,
            stacklevel=4,
        )


@contextlib.contextmanager
def _disable_fast_path() -> Iterator[None]:
    """A transformer layer in eval would run a fused op that never calls its dropout layers."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


_disabled_fast_path = SharedContext(_disable_fast_path)


@contextlib.contextmanager
def mc_dropout(model: Model, *, hold: bool = False, batch_dim: int = 0) -> Iterator[Model]:
    """Puts a model in eval mode, except that its dropout stays active (Gal and Ghahramani 2016).

    This covers every dropout, DropBlock and stochastic depth layer, and every dropout call or
    attention rate in the model's code that depends on `self.training`. Batch norm, layer drop,
    auxiliary heads and all other uses of the flag behave as in eval. To distinguish them, the first
    call in the block replays each module that reads the flag, and restores its state afterwards.
    Compiled code runs eagerly inside the block.

    The model is restored on exit. If it ran and applied no dropout, exit raises `RuntimeError`.

    With `hold`, the whole block uses one subnetwork: all samples of the same shape get the same
    masks, in any batch. The model then runs one sample at a time, so its batched inputs and all its
    outputs must have the batch in `batch_dim`.

    >>> model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), rk.nn.Dropout())
    >>> with rk.mc_dropout(model):
    ...     [layer.training for layer in model]
    [False, True]
    """
    check_model(model)
    batch_dim = check_integer("batch_dim", batch_dim, 0)
    selector = FlagSelector()
    detector = _DropoutDetector(selector)
    tags = {
        module: ModuleTag(is_drop_layer(module), detector.observe_call, selector.read_flag)
        for module in model.modules()
    }
    with contextlib.ExitStack() as stack:
        for module, tag in tags.items():
            stack.callback(setattr, module, "training", module.training)
            module.training = tag.is_drop_layer
            if isinstance(module, torch.jit.ScriptModule):
                # Neither the calls nor the flag reads of TorchScript code can be observed.
                detector.has_dropped |= tag.is_drop_layer
                if not tag.is_drop_layer:
                    _warn_of_scripted_dropout(module)
        stack.enter_context(_disabled_fast_path)
        stack.enter_context(track_modules(tags))
        if hold:
            stack.enter_context(fix_masks(model, batch_dim))
        yield model
    if detector.has_run and not detector.has_dropped:
        raise RuntimeError(
            "model ran under mc_dropout but applied no dropout; it needs a dropout layer or call"
            " with a rate above 0"
        )
