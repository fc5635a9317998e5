"""Lists the random calls in one training forward pass of a model.

A function mode intercepts each PyTorch call, and a change in a generator's state identifies the
random ones. The Python stack then attributes each to a known regularizer or to the model's code.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from .._patching.overrides import check_model
from .._patching.transforms import find_transform
from .._torch_compat.modes import disable_torch_function
from ..ops.attention import compute_attention
from .attention_wrappers import (
    ATTENTION,
    ATTENTION_PARAMETERS,
    MULTI_HEAD_ATTENTION,
    get_attention_fallback_reason,
)
from .call_inspection import (
    Arguments,
    bind_arguments,
    find_layer_rate,
    find_rate,
    find_user_frame,
    get_frame_arguments,
    get_module_name,
    walk_stack,
)
from .explanation import Explanation, RandomCall
from .function_patching import Function, copy_function
from .functional_wrappers import DROPOUT_SPECS, get_dropout_fallback_reason
from .peft import get_lora_advice
from .preserve_state import preserve_state
from .rng_state import get_torch_rng_states

# Takes the modules that enclose a random call, innermost first. Returns the line of code that would
# make the call faster, or None.
Adviser = Callable[[Sequence[Module]], str | None]


def _is_convertible(module: Module, *, requires_skip_dropped: bool) -> bool:
    match = find_transform(module)
    if match is None or match.skip_reason is not None:
        return False
    return match.transform.requires_skip_dropped == requires_skip_dropped


def _advise_on_skipping(modules: Sequence[Module]) -> str | None:
    if len(modules) > 1 and _is_convertible(modules[1], requires_skip_dropped=True):
        return "rk.convert(model, skip_dropped=True)"
    return None


_ADVISERS: list[Adviser] = [_advise_on_skipping, get_lora_advice]

_OP_MODULE_PREFIXES = (
    "regkernels.ops.",
    "regkernels.augment.",
    "regkernels.integrations.timm_dropblock",
)
_OTHER_RANDOM_FUNCTIONS = "choose_samples", "new_key"
_THIRD_PARTY_MODULES = (
    "timm.layers.drop",
    "torchvision.ops.drop_block",
    "torchvision.ops.stochastic_depth",
)


def _is_regularizer_frame(frame: FrameType) -> bool:
    module_name, function_name = get_module_name(frame), frame.f_code.co_name
    if module_name.startswith("regkernels."):
        is_op = module_name.startswith(_OP_MODULE_PREFIXES)
        return is_op or function_name in _OTHER_RANDOM_FUNCTIONS
    return module_name in _THIRD_PARTY_MODULES and function_name != "forward"


@dataclasses.dataclass
class _Call:
    """A call of a regularizer, which has a `frame`, or of a PyTorch `function` outside one."""

    name: str
    arguments: Arguments
    frame: FrameType | None = None
    function: Function | None = None
    saved_storages: dict[int, int] = dataclasses.field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self.arguments.values() if isinstance(value, Tensor)]

    @property
    def uses_kernels(self) -> bool:
        return self.frame is not None and get_module_name(self.frame).startswith("regkernels.")

    @property
    def has_key(self) -> bool:
        key = self.arguments.get("dropout_key" if self.name == ATTENTION else "key")
        return self.uses_kernels and key is not None


def _get_storage_sizes(*tensors: Tensor) -> dict[int, int]:
    """Maps storage addresses to sizes in bytes. A tensor with no storage is keyed by its id."""
    sizes = {}
    for tensor in tensors:
        try:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        except RuntimeError:
            sizes[id(tensor)] = tensor.numel() * tensor.element_size()
    return sizes


def _count_bytes(storage_sizes: Mapping[int, int], excluded_tensors: Sequence[Tensor]) -> int:
    excluded = _get_storage_sizes(*excluded_tensors)
    return sum(size for address, size in storage_sizes.items() if address not in excluded)


def _get_rate(call: _Call, modules: Sequence[Module]) -> float | None:
    if modules and isinstance(modules[0], torch.nn.RNNBase):
        return find_layer_rate(modules[0])
    rate = find_rate(call.arguments)
    return find_layer_rate(call.arguments.get("self")) if rate is None else rate


def _count_elements(call: _Call, output: object) -> int:
    query, key = call.arguments.get("query"), call.arguments.get("key")
    if isinstance(query, Tensor) and isinstance(key, Tensor) and not query.is_nested:
        return math.prod(query.shape[:-1]) * key.shape[-2]
    if call.frame is None and isinstance(output, Tensor):
        return output.numel()
    return call.tensors[0].numel() if call.tensors else 0


def _advise_on_attention(call: _Call) -> str:
    arguments: list[Any] = [call.arguments.get(name) for name in ATTENTION_PARAMETERS]
    arguments += [bool(call.arguments.get(name)) for name in ("is_causal", "enable_gqa")]
    if reason := get_attention_fallback_reason(*arguments):
        return f"none: {reason}"
    caller = find_user_frame(walk_stack())
    function = torch.nn.functional.scaled_dot_product_attention
    original = getattr(function, "__wrapped__", function)
    if caller and any(value is original for value in caller.f_globals.values()):
        return f"rk.enable(), before importing {get_module_name(caller)}"
    return "rk.enable()"


def _advise_on_torch_function(call: _Call) -> str:
    """Returns the line that would make a PyTorch call use the kernels, or why none would."""
    if call.name == ATTENTION:
        return _advise_on_attention(call)
    if call.name in DROPOUT_SPECS and getattr(call.function, "__module__", "") != "torch":
        spec, p = DROPOUT_SPECS[call.name], call.arguments.get("p")
        reason = get_dropout_fallback_reason(spec, call.tensors[0], p)
        return f"none: {reason}" if reason else "rk.enable()"
    return "call F.dropout, and rk.enable()" if call.name.startswith("dropout") else ""


def _get_advice(call: _Call, modules: Sequence[Module]) -> str:
    for adviser in _ADVISERS:
        if advice := adviser(modules):
            return advice
    if call.uses_kernels:
        return ""
    if call.frame is None:
        return _advise_on_torch_function(call)
    if modules and _is_convertible(modules[0], requires_skip_dropped=False):
        return "rk.convert(model)"
    return "call rk.dropblock" if "block" in call.name else "call rk.stochastic_depth"


class _RandomCallRecorder(TorchFunctionMode):
    def __init__(self, model: Module) -> None:
        super().__init__()
        self.module_names = {module: name for name, module in model.named_modules()}
        self.rng_states = get_torch_rng_states()
        self.last_call: _Call | None = None
        self.is_call_running = False
        self.records: list[tuple[_Call, RandomCall]] = []
        # Keeping the saved tensors alive prevents the allocator from reusing their addresses.
        self.saved_tensors: list[Tensor] = []

    def _find_regularizer_call(self) -> _Call | None:
        frames = [frame for frame in walk_stack() if _is_regularizer_frame(frame)]
        if not frames:
            return None
        outermost = frames[-1]
        if self.last_call is not None and self.last_call.frame is outermost:
            return self.last_call
        name = outermost.f_code.co_name
        name = ATTENTION if name == compute_attention.__name__ else name
        return _Call(name, get_frame_arguments(outermost), frame=outermost)

    def record_saved_tensor(self, tensor: Tensor) -> Tensor:
        call = self.last_call if self.is_call_running else self._find_regularizer_call()
        with disable_torch_function():
            self.saved_tensors.append(tensor.detach())
            if call is not None:
                call.saved_storages.update(_get_storage_sizes(tensor))
        return self.saved_tensors[-1]

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Arguments | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        if name == MULTI_HEAD_ATTENTION:
            # The mode is inactive while `func` runs, so run a copy that does not dispatch to it.
            original = getattr(func, "__wrapped__", func)
            with self:
                return copy_function(original, has_torch_function=lambda _: False)(*args, **kwargs)
        call = self._find_regularizer_call()
        call = call or _Call(name, bind_arguments(name, args, kwargs), function=func)
        self.last_call, self.is_call_running = call, True
        try:
            output = func(*args, **kwargs)
        finally:
            self.is_call_running = False
        previous_states, self.rng_states = self.rng_states, get_torch_rng_states()
        is_recorded = bool(self.records) and self.records[-1][0] is call
        if (previous_states != self.rng_states or call.has_key) and not is_recorded:
            self.records.append((call, self._describe_call(call, output)))
        return output

    def _describe_call(self, call: _Call, output: object) -> RandomCall:
        receivers = (frame.f_locals.get("self") for frame in walk_stack())
        modules = list(
            dict.fromkeys(x for x in receivers if isinstance(x, Module) and x in self.module_names)
        )
        is_private_op = call.uses_kernels and call.name not in vars(sys.modules["regkernels"])
        return RandomCall(
            where=(self.module_names[modules[0]] if modules else "") or "the model",
            what=type(modules[0]).__name__ if is_private_op and modules else call.name,
            rate=_get_rate(call, modules),
            elements=_count_elements(call, output),
            saved_bytes=0,
            ours=call.uses_kernels,
            advice=_get_advice(call, modules),
        )

    def build_explanation(self, model: Module) -> Explanation:
        parameters = list(model.parameters())
        rows = [
            row._replace(saved_bytes=_count_bytes(call.saved_storages, call.tensors + parameters))
            for call, row in self.records
        ]
        return Explanation(rows, _count_bytes(_get_storage_sizes(*self.saved_tensors), parameters))


def _clone_if_tensor(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def explain(model: Module, /, *args: object, **kwargs: object) -> Explanation:
    """Runs one training forward pass on these arguments, and prints each random call in it.

    A row gives the call's module, its rate and element count, the bytes that it saves for backward
    excluding its inputs, whether it runs regkernels' kernels, and the line that would make it do
    so. The same data is returned. The model, the inputs and the generators are unchanged.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Dropout(0.1))
    >>> explanation = rk.explain(model, torch.ones(128, 64))
    where  what     rate  elements      saves  ours  to do
    1      dropout   0.1    65,536  256.0 KiB  no    rk.enable()
    Random calls: 1, of which ours: 0. They save 256.0 KiB of the 288.0 KiB saved for backward.
    """
    check_model(model)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        preserve_state(model),
    ):
        model.train()
        args = tuple(map(_clone_if_tensor, args))
        kwargs = {name: _clone_if_tensor(value) for name, value in kwargs.items()}
        recorder = _RandomCallRecorder(model)
        hooks = torch.autograd.graph.saved_tensors_hooks(recorder.record_saved_tensor, lambda x: x)
        with hooks, recorder:
            model(*args, **kwargs)
    explanation = recorder.build_explanation(model)
    print(explanation)
    return explanation
