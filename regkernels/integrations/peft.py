"""Transforms that make peft's LoRA layers use the fused adapters."""

from collections.abc import Sequence
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict

from .._patching.overrides import get_qualified_name
from .._patching.transforms import ModuleTransform, find_transform, register_transforms
from .._torch_compat.modes import is_exporting
from .._torch_compat.module_calls import get_direct_forward
from .._torch_compat.modules import get_children, get_parameters
from .._utils.checks import cast_for_autocast, is_supported_tensor
from ..nn.dropout import Dropout
from ..nn.scheduled_rate import to_op_rate
from ..ops.dropout_linear import dropout_linear
from ..ops.lora import apply_dropout_dora, apply_dropout_lora, can_accumulate

_TRANSPOSED_LINEAR = "transformers.pytorch_utils.Conv1D"
_DORA_VARIANT = "peft.tuners.lora.variants.DoraLinearVariant"
_DORA_LAYER = "peft.tuners.lora.dora.DoraLinearLayer"
# These return a new tensor that their backward does not read, so an adapter can accumulate into it.
_QUANTIZED_LINEARS = "bitsandbytes.nn.modules.Linear4bit", "bitsandbytes.nn.modules.Linear8bitLt"


def _can_bypass_forward(module: Module) -> bool:
    """A hook might all-gather a sharded weight or record inputs for per-sample gradients."""
    return get_direct_forward(module) is not None


def _is_plain_dropout(module: Module) -> TypeGuard[Dropout]:
    forward = get_direct_forward(module)
    return (
        (forward is torch.nn.Dropout.forward or forward is Dropout.forward)
        and not module.inplace
        and getattr(module, "shared_dims", ()) == ()
    )


def _is_plain_linear(module: Module) -> TypeGuard[torch.nn.Linear]:
    return type(module) is torch.nn.Linear and _get_weight_and_bias(module) is not None


def _get_weight_and_bias(layer: Module) -> tuple[Tensor, Tensor | None] | None:
    """Returns None unless a linear layer's forward can be replaced by ops on these tensors."""
    parameters = get_parameters(layer)
    weight: Any
    bias: Any
    if "weight" in parameters and "bias" in parameters:
        weight, bias = parameters["weight"], parameters["bias"]
    else:  # FSDP1 replaces parameters with plain attributes.
        weight, bias = layer.weight, layer.bias
    is_supported = is_supported_tensor(weight) and (bias is None or is_supported_tensor(bias))
    return (weight, bias) if is_supported and _can_bypass_forward(layer) else None


def _get_dense_base(layer: Module) -> tuple[Tensor, Tensor | None] | None:
    """Returns a dense base layer's weight, as [out_features, in_features], and its bias."""
    if type(layer) is torch.nn.Linear:
        return _get_weight_and_bias(layer)
    if get_qualified_name(type(layer)) != _TRANSPOSED_LINEAR:
        return None
    parameters = _get_weight_and_bias(layer)
    return parameters and (parameters[0].t(), parameters[1])


def _get_projection_weight(layer: Module) -> Tensor | None:
    parameters = _get_weight_and_bias(layer) if type(layer) is torch.nn.Linear else None
    return parameters[0] if parameters and parameters[1] is None else None


def _compute_writable_output(layer: Module, x: Tensor) -> Tensor:
    is_quantized = get_qualified_name(type(layer)) in _QUANTIZED_LINEARS
    # Another layer, or a hook, might still use the output.
    return layer(x) if is_quantized and _can_bypass_forward(layer) else layer(x).clone()


# The last arguments of apply_dropout_lora and apply_dropout_dora: down, up, scaling, p, training.
_Adapter = tuple[Tensor, Tensor, float, float | Tensor, bool]


def _get_adapter(dropout: Module, down: Module, up: Module, scaling: float) -> _Adapter | None:
    """Returns None if one of the adapter's layers must be called as a module."""
    if _is_plain_dropout(dropout):
        p = to_op_rate(dropout.p)
    elif type(dropout) is torch.nn.Identity and _can_bypass_forward(dropout):
        p = 0.0
    else:
        return None
    down_weight, up_weight = _get_projection_weight(down), _get_projection_weight(up)
    if down_weight is None or up_weight is None or type(scaling) not in (float, int):
        return None
    return down_weight, up_weight, scaling, p, dropout.training


class FusedLora(Module):
    """A mixin that fuses LoRA and DoRA in training. Every other call runs peft's forward."""

    active_adapters: list[str]
    base_layer: Module
    cast_input_dtype_enabled: bool
    disable_adapters: bool
    lora_A: ModuleDict
    lora_B: ModuleDict
    lora_dropout: ModuleDict
    lora_magnitude_vector: ModuleDict
    lora_variant: dict[str, object]
    merged: bool
    scaling: dict[str, float]

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs or not (adapters := self._get_fused_adapters(x)):
            return super().forward(x, *args, **kwargs)
        if (
            can_accumulate()
            and all(adapters.values())
            and self.lora_variant.keys().isdisjoint(adapters)
        ):
            return self._accumulate_adapters(x, *adapters.values())
        result = base_output = self.base_layer(x)
        for name, adapter in adapters.items():
            if name in self.lora_variant:
                result = self._add_dora(name, x, result, adapter)
            else:
                result = result + self._project_up(name, self._project_down(name, x))
        return result.to(base_output.dtype)

    def _get_fused_adapters(self, x: Tensor) -> dict[str, Any] | None:
        """Maps each active adapter's name to `_get_adapter`, or returns None if peft must run."""
        # These dicts bypass Module.__getattr__, which would dominate this method's time.
        children: Any = get_children(self)
        dropouts: Any = get_children(children["lora_dropout"])
        downs: Any = get_children(children["lora_A"])
        adapters: dict[str, _Adapter | None] = {}
        is_training = False
        for name in self.active_adapters:
            if name in downs:
                adapters[name] = None
                is_training = is_training or dropouts[name].training
        if not is_training or self.disable_adapters or self.merged or is_exporting():
            return None
        if not (self.cast_input_dtype_enabled and is_supported_tensor(x)):
            return None
        ups: Any = get_children(children["lora_B"])
        for name in adapters:
            adapter = _get_adapter(dropouts[name], downs[name], ups[name], self.scaling[name])
            if name in self.lora_variant and not (adapter and self._can_fuse_variant(name)):
                return None
            adapters[name] = adapter
        return adapters

    def _can_fuse_variant(self, adapter_name: str) -> bool:
        # With no dropout, and in eval, peft's DoRA reuses the base layer's output.
        return (
            self.training
            and _is_dense_dora(self, adapter_name)
            and _is_plain_dropout(self.lora_dropout[adapter_name])
        )

    def _accumulate_adapters(self, x: Tensor, first: _Adapter, *others: _Adapter) -> Tensor:
        layer: Any = get_children(self)["base_layer"]
        weight, addend = _get_dense_base(layer) or (None, _compute_writable_output(layer, x))
        if others and weight is not None:
            x = cast_for_autocast(x)  # All adapters then save the copy that the base layer needs.
        result = apply_dropout_lora(x, weight, addend, *first)
        for adapter in others:
            result = apply_dropout_lora(x, None, result, *adapter)
        return result

    def _add_dora(self, adapter_name: str, x: Tensor, result: Tensor, adapter: _Adapter) -> Tensor:
        weight, _ = cast(Any, _get_dense_base(self.base_layer))
        magnitude = cast(Tensor, self.lora_magnitude_vector[adapter_name].weight)
        return apply_dropout_dora(x, result, weight, magnitude, *adapter)

    def _project_down(self, adapter_name: str, x: Tensor) -> Tensor:
        dropout, linear = self.lora_dropout[adapter_name], self.lora_A[adapter_name]
        if _is_plain_dropout(dropout) and _is_plain_linear(linear):
            p = to_op_rate(dropout.p)
            return dropout_linear(x, linear.weight, linear.bias, p, dropout.training)
        return linear(dropout(x.to(cast(Tensor, linear.weight).dtype)))

    def _project_up(self, adapter_name: str, low_rank: Tensor) -> Tensor:
        linear, scaling = self.lora_B[adapter_name], self.scaling[adapter_name]
        if _is_plain_linear(linear) and linear.bias is None:
            # Scaling the input saves a pass over the full-size output in forward and in backward.
            return linear(low_rank * scaling)
        return linear(low_rank) * scaling


def _is_dense_dora(layer: Any, adapter_name: str) -> bool:
    if get_qualified_name(type(layer.lora_variant[adapter_name])) != _DORA_VARIANT:
        return False
    magnitude = layer.lora_magnitude_vector[adapter_name]
    return (
        get_qualified_name(type(magnitude)) == _DORA_LAYER
        and _can_bypass_forward(magnitude)
        and is_supported_tensor(magnitude.weight)
        and _get_dense_base(layer.base_layer) is not None
    )


def _get_dropout_layers(layer: Module) -> list[Module]:
    children = layer.get_submodule("lora_dropout").children()
    return [module for module in children if type(module) is not torch.nn.Identity]


def _has_dropout(layer: Module) -> bool:
    return bool(_get_dropout_layers(layer))


def _get_skip_reason(layer: Module, base_class: type[Module]) -> str | None:
    if not hasattr(layer, "lora_variant") or not hasattr(layer, "cast_input_dtype_enabled"):
        return "this version of peft is too old"
    for name, variant in vars(layer)["lora_variant"].items():
        if not _is_dense_dora(layer, name):
            return (
                f"its adapter '{name}' is a {type(variant).__name__}, and only plain LoRA, or DoRA"
                " on a dense layer with no hooks, is fused"
            )
    dropouts, linears = _get_dropout_layers(layer), layer.get_submodule("lora_A").children()
    if not all(map(_is_plain_dropout, dropouts)) or not all(map(_is_plain_linear, linears)):
        return "its dropout or lora_A has hooks, or is not an nn.Dropout or nn.Linear"
    return None


_LINEAR_LORA = ModuleTransform(FusedLora, _get_skip_reason, _has_dropout, report_prefix="lora.")
_OTHER_LORA = _LINEAR_LORA._replace(
    mixin=None, get_skip_reason=lambda *_: "its base layer is not a dense or bitsandbytes Linear"
)

register_transforms(
    {
        # Each of these three computes base_layer(x) + lora_B(lora_A(dropout(x))) * scaling.
        "peft.tuners.lora.layer.Linear": _LINEAR_LORA,
        "peft.tuners.lora.bnb.Linear4bit": _LINEAR_LORA,
        "peft.tuners.lora.bnb.Linear8bitLt": _LINEAR_LORA,
        "peft.tuners.lora.layer.LoraLayer": _OTHER_LORA,
    }
)


def get_lora_advice(module_stack: Sequence[Module]) -> str | None:
    """Returns `explain`'s advice for the dropout of a LoRA layer that `convert` would fuse.

    `module_stack` lists the modules that are running, innermost first.
    """
    if len(module_stack) < 2 or find_transform(module_stack[1]) != (_LINEAR_LORA, None):
        return None
    if module_stack[0] not in _get_dropout_layers(module_stack[1]):
        return None
    return "rk.convert(model), after get_peft_model"
