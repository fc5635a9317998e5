"""Residual blocks that skip the samples which stochastic depth drops."""

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

from torch import Tensor
from torch.nn import Module

from .._patching.overrides import (
    find_base_class,
    get_overridden_method,
    get_qualified_name,
    get_source_class,
)
from .._patching.source import (
    SourceError,
    compile_function,
    parse_function,
    reapply_wrappers,
    split_decorators,
)
from .._patching.transforms import ModuleTransform, register_transforms
from .._torch_compat.modes import is_exporting
from .._torch_compat.modules import get_children, has_hooks
from .._utils.checks import is_supported_tensor
from ..nn.depth import DropPath, StochasticDepth
from ..nn.skipping import Branch, SelectSamples, add_kept_samples, compute_whole_branch
from .branch_outlining import ADD_FUNCTION_NAME, OutlinedBranch, outline_branches
from .drop_path import ForeignDropPath, get_drop_path_skip_reason, is_foreign_drop_path

_DEPTH_LAYERS = (
    "timm.layers.drop.DropPath",
    "torchvision.ops.stochastic_depth.StochasticDepth",
    "regkernels.nn.DropPath",
    "regkernels.nn.StochasticDepth",
)
# The variables in which a block returns attention weights, which are used only on request.
_ATTENTION_WEIGHT_NAMES = {"attn_weights", "attention_outputs", "outputs"}

# Regular expressions for the qualified names of the classes whose own forward computes each sample
# independently of the other samples in the batch.
_per_sample_patterns = [
    r"torch\.nn\.modules\.(linear|conv|normalization|dropout|pooling|container)\.\w+",
    r"torch\.nn\.modules\.activation\.(?!Softm|LogSoftm|GLU|Multihead)\w+",
    r"peft\.tuners\.lora\.(layer\.(Linear|Conv\dd)|dora\.Dora(Linear|Conv\dd)Layer)",
    r"regkernels\.nn\.Dropout",
    *map(re.escape, _DEPTH_LAYERS),
]


def add_branch(residual: Tensor, branch: Branch, depth_layer: Module) -> Tensor:
    """Returns `residual + depth_layer(branch)`, and computes only the kept samples if possible."""
    p, rescale = None, True
    if isinstance(depth_layer, DropPath):
        p, rescale = depth_layer.drop_prob, depth_layer.scale_by_keep
    elif isinstance(depth_layer, StochasticDepth) and depth_layer.mode == "row":
        p = depth_layer.p  # type: ignore[assignment]
    if (
        p is not None
        and not isinstance(p, Tensor)
        and depth_layer.training
        and not has_hooks(depth_layer)
        and isinstance(residual, Tensor)
        and is_supported_tensor(residual)
    ):
        return add_kept_samples(residual, branch, p, rescale)
    return residual + depth_layer(compute_whole_branch(branch))


def _is_per_sample_input(value: object, residual: Tensor) -> bool:
    """Such a tensor, like an attention mask, broadcasts against [batch, heads, rows, columns]."""
    is_4d = type(value) is Tensor and value.dim() == 4 and residual.dim() <= 4
    return is_4d and cast(Tensor, value).shape[0] == residual.shape[0]


def _is_shared_input(value: object, residual: Tensor) -> bool:
    """Returns whether `value` is known not to depend on which samples the branch computes."""
    if isinstance(value, dict):
        return not value.get("output_attentions") and _is_shared_input([*value.values()], residual)
    if isinstance(value, tuple | list):
        return all(_is_shared_input(item, residual) for item in value)
    if type(value) is Tensor:
        return value.dim() == 0 or value.shape[0] != residual.shape[0]
    return value is None or isinstance(value, int | float | str)


def _add_outlined_branch(
    layer: Module,
    residual: Tensor,
    branch: Callable[..., tuple[Tensor, object]],
    inputs: dict[str, Any],
) -> tuple[Tensor, object]:
    """The function that a forward calls after `outline_branches` has edited it."""
    is_depth_layer = isinstance(layer, DropPath | StochasticDepth) and isinstance(residual, Tensor)
    names = [n for n in inputs if is_depth_layer and _is_per_sample_input(inputs[n], residual)]
    other_inputs = {name: value for name, value in inputs.items() if name not in names}
    other_results = []

    def compute_branch(select: SelectSamples) -> Tensor:
        selected_inputs = {name: select(inputs[name]) for name in names}
        update, results = branch(select(residual), **other_inputs, **selected_inputs)
        other_results.append(results)
        return update

    if is_depth_layer and _is_shared_input(other_inputs, residual):
        out = add_branch(residual, compute_branch, layer)
    else:
        out = residual + layer(compute_whole_branch(compute_branch))
    return out, other_results[0]


class _RewrittenForward(NamedTuple):
    forward: Callable[..., object] | None
    branches: list[OutlinedBranch]
    error: str | None = None


@functools.cache
def _rewrite_forward(forward: Callable[..., object]) -> _RewrittenForward:
    try:
        *wrappers, function = split_decorators(forward)
        definition = parse_function(function)
        branches = outline_branches(definition)
        function = compile_function(function, definition, {ADD_FUNCTION_NAME: _add_outlined_branch})
        return _RewrittenForward(reapply_wrappers(wrappers, function), branches)
    except SourceError as error:
        return _RewrittenForward(None, [], str(error))


class SkippingBlock(Module):
    """The base of the mixins that replace a block's training forward."""

    if TYPE_CHECKING:  # the original class defines the attributes

        def __getattr__(self, name: str) -> Any: ...

    def should_skip_samples(self) -> bool:
        return self.training and not is_exporting()


class RewrittenBlock(SkippingBlock):
    """A mixin that runs the block's own forward with each residual branch outlined."""

    skipping_forward: ClassVar[Callable[..., object] | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        original_forward = get_overridden_method(super().forward)
        if original_forward is not Module.forward:  # which it is for another mixin
            cls.skipping_forward = _rewrite_forward(original_forward).forward

    def forward(self, *args: object, **kwargs: object) -> object:
        skipping_forward = type(self).skipping_forward
        if skipping_forward is None or not self.should_skip_samples():
            return super().forward(*args, **kwargs)
        return skipping_forward(self, *args, **kwargs)


def _is_depth_layer(module: Module | None) -> bool:
    return module is not None and (
        isinstance(module, DropPath)
        or find_base_class(module, _DEPTH_LAYERS) is not None
        or is_foreign_drop_path(module)
    )


def has_depth_layer(module: Module) -> bool:
    return any(map(_is_depth_layer, module.children()))


def _is_per_sample_class(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in _per_sample_patterns)


def _is_per_sample(module: Module) -> bool:
    name = get_qualified_name(get_source_class(module))
    if "forward" in vars(module) or getattr(module, "shared_dims", ()) != ():
        return False
    if name == "torch.nn.modules.activation.Softmax":
        return vars(module)["dim"] == -1
    if isinstance(module, ForeignDropPath) or _is_per_sample_class(name):
        return True
    return is_foreign_drop_path(module) and get_drop_path_skip_reason(module) is None


def _find_interaction(block: Module) -> str | None:
    for name, module in block.named_modules():
        if any("BatchNorm" in cls.__name__ for cls in type(module).__mro__):
            return f"samples interact in {name} ({type(module).__name__})"
    for name, module in block.named_modules():
        if module is not block and not _is_per_sample(module):
            return f"samples might interact in {name} ({type(module).__name__})"
    return None


def get_rewriting_skip_reason(block: Module, base_class: type[Module]) -> str | None:
    forward = get_source_class(block).forward
    rewritten, children = _rewrite_forward(forward), get_children(block)
    branches = [b for b in rewritten.branches if _is_depth_layer(children.get(b.layer_name))]
    if reason := rewritten.error or _find_interaction(block):
        return reason
    if not branches:
        return "its forward has no residual + drop_path(branch(residual))"
    is_known = _is_per_sample_class(f"{forward.__module__}.{forward.__qualname__.split('.')[0]}")
    for _, called_names, escaping_names in branches:
        if escaping_names and not (is_known and _ATTENTION_WEIGHT_NAMES.issuperset(escaping_names)):
            return f"its forward uses {', '.join(escaping_names)} outside the residual branch"
        if not is_known and (called_names is None or not called_names <= children.keys()):
            return "samples might interact in its forward"
    if not is_known and any(getattr(module, "inplace", False) for module in children.values()):
        return "an in-place layer might modify the residual"
    return None


def register_restated_block(class_name: str, mixin: type[SkippingBlock], names: str) -> None:
    """Registers a mixin that reimplements a forward which uses the attributes and globals `names`.

    A forward that uses other names comes from another version of its library, and is rewritten.
    """

    def is_candidate(block: Module) -> bool:
        code = getattr(get_source_class(block).forward, "__code__", None)
        return has_depth_layer(block) and code is not None and {*code.co_names} == {*names.split()}

    transform = ModuleTransform(
        mixin, lambda block, _: _find_interaction(block), is_candidate, True
    )
    register_transforms({class_name: transform})


def register_per_sample_classes(*patterns: str) -> None:
    """Registers regular expressions for a library's classes that treat samples independently."""
    _per_sample_patterns.extend(patterns)


register_transforms(
    {
        get_qualified_name(Module): ModuleTransform(
            RewrittenBlock, get_rewriting_skip_reason, has_depth_layer, requires_skip_dropped=True
        )
    }
)
