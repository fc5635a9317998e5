"""Launches Triton kernels with little host overhead.

A launcher and Triton's dispatch take several times as long as a typical kernel. So the first call
with a given signature (shapes, strides, dtypes and scalar arguments) runs the launcher on
placeholders and records its launches, and later calls replay them directly on the compiled kernels.
The key, `offset` and `Rate` arguments are not part of the signature. A launcher that reads more
than tensor metadata, or that calls a PyTorch op, runs in full on every call.

Kernel arguments may be nested tuples or named tuples of tensors, keys and scalars. Triton passes a
float inside a tuple as float32: wrap it in `Float64Bits` where that matters, as it does for a rate.
"""

import functools
import inspect
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar, cast

import torch
import triton
from torch import Tensor

from regkernels._signature import get_launch_signature
from regkernels._utils.call_recorder import REPLAY_BLOCKERS, DriverLaunch, KernelParameter
from regkernels._utils.types import KeyWords, Rate

MAX_PLANS = 1024  # per launcher
# A replay calls `CompiledKernel.run`, whose arguments are private to Triton. Other versions go
# through Triton's dispatch on every call.
REPLAY_VERSIONS = ("3.6", "3.8")
# Triton specializes on the integers in a tuple. These have neither of the properties that it looks
# for (equal to 1, divisible by 16).
_GENERIC_INT32, _GENERIC_INT64 = 3, 2**62 + 1
_PARAMETER_KINDS = {
    "fp64": "float64",
    "fp32": "float32",
    **{f"{sign}{bits}": "integer" for sign in "iu" for bits in (1, 8, 16, 32, 64)},
}
# With any of these, a launch has more parameters or attributes than `DriverLaunch` describes.
_UNSUPPORTED_OPTIONS = (
    *("global_scratch_size", "profile_scratch_size", "instrumentation_mode"),
    *("launch_cooperative_grid", "launch_pdl"),
)

Launcher = Callable[..., None]
P = ParamSpec("P")
T = TypeVar("T")


class KernelLaunch(NamedTuple):
    kernel: triton.JITFunction
    grid: tuple[int, ...]
    args: tuple[object, ...]
    num_warps: int
    max_registers: int | None = None
    num_stages: int | None = None


def map_leaves(function: Callable[[Any], object], value: object) -> Any:
    """Applies `function` to the leaves of nested tuples. A `KeyWords` is a leaf."""
    if isinstance(value, tuple) and type(value) is not KeyWords:
        return getattr(value, "_make", tuple)(map_leaves(function, item) for item in value)
    return function(value)


def _contains(value: object, types: type | tuple[type, ...]) -> bool:
    if isinstance(value, types):
        return True
    return isinstance(value, tuple) and any(_contains(item, types) for item in value)


class _UnspecializedInt(int):
    __slots__ = ()


def mark_unspecialized(sizes: T) -> T:
    """Marks integers, alone or in nested tuples, so that all their values share one variant.

    Triton compiles separate variants for 1 and for multiples of 16, and `do_not_specialize` does
    not apply inside tuples.
    """
    return cast(T, map_leaves(lambda n: _UnspecializedInt(n) if type(n) is int else n, sizes))


class Float64Bits:
    """A float argument that the kernel receives as an int64, to be decoded with `from_bits`."""

    __slots__ = ("value",)

    def __init__(self, value: float) -> None:
        self.value = value


def encode_float64(value: float) -> int:
    return cast(int, struct.unpack("q", struct.pack("d", value))[0])


class NotReplayableError(Exception):
    """The launcher needs a value that is not part of the call's signature."""


class Placeholder:
    """A launcher argument whose value each replay supplies. It can only be passed to `launch`."""

    __slots__ = ("arg_index", "example")

    def __init__(self, arg_index: int, example: object) -> None:
        self.arg_index, self.example = arg_index, example

    def _raise_not_replayable(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotReplayableError

    def __getattr__(self, name: str) -> object:
        raise AttributeError(name) if name.startswith("__") else NotReplayableError(name)

    __torch_function__ = classmethod(_raise_not_replayable)  # type: ignore[var-annotated]
    __bool__ = __float__ = __index__ = __getitem__ = __neg__ = __abs__ = _raise_not_replayable
    __eq__ = __hash__ = __lt__ = __le__ = __gt__ = __ge__ = _raise_not_replayable
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _raise_not_replayable
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = _raise_not_replayable
    __pow__ = __rpow__ = __and__ = __lshift__ = __rshift__ = __round__ = _raise_not_replayable


class ScalarPlaceholder(Placeholder):
    __slots__ = ()


class TensorSpec(Placeholder):
    """The metadata of a tensor argument."""

    __slots__ = ()
    _METADATA = (
        *("device", "dtype", "element_size", "is_floating_point", "itemsize"),
        *("dim", "is_contiguous", "ndim", "numel", "shape", "size", "stride"),
    )

    def __getattr__(self, name: str) -> object:
        return getattr(self.example, name) if name in self._METADATA else super().__getattr__(name)

    def __len__(self) -> int:
        return len(self.example)  # type: ignore[arg-type]


class _Recorder(threading.local):
    launches: list[KernelLaunch] | None = None


_recorder = _Recorder()


def launch_kernel(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    *args: object,
    num_warps: int = 4,
    num_stages: int | None = None,
    registers: int | None = None,
) -> None:
    """Replaces `kernel[grid](*args)` in launchers.

    `registers` is the limit per thread. Without one, ptxas may spill a few to raise occupancy.
    """
    request = KernelLaunch(kernel, (*grid, 1, 1)[:3], args, num_warps, registers, num_stages)
    if _recorder.launches is None:
        compile_kernel(request)[request.grid](*map_leaves(_get_runtime_value, args))
    else:
        _check_replayable(request)
        _recorder.launches.append(request)


def _get_runtime_value(arg: object) -> object:
    if type(arg) is KeyWords:
        return arg[:2]
    return encode_float64(arg.value) if type(arg) is Float64Bits else arg


def _check_replayable(request: KernelLaunch) -> None:
    if _contains(request.args, (Tensor, KeyWords)):
        raise NotReplayableError("the launcher created a tensor or a key")
    if not isinstance(request.kernel, triton.JITFunction):
        return
    for parameter, arg in zip(request.kernel.params, request.args, strict=True):
        if parameter.is_constexpr and _contains(arg, Placeholder):
            raise NotReplayableError(f"{parameter.name} is a compile-time constant")


def get_example_value(arg: object) -> object:
    """Returns the value from which Triton selects a variant for the leaf argument `arg`."""
    if isinstance(arg, Placeholder):
        return get_example_value(arg.example)
    if type(arg) is KeyWords:
        return _GENERIC_INT64, _GENERIC_INT64
    if type(arg) is _UnspecializedInt:
        return _GENERIC_INT32 if abs(arg) < 2**31 else _GENERIC_INT64
    return _GENERIC_INT64 if type(arg) is Float64Bits else arg


def compile_kernel(request: KernelLaunch) -> triton.KernelInterface:
    """Returns the compiled variant, or the kernel itself under the interpreter."""
    if not isinstance(request.kernel, triton.JITFunction):
        return request.kernel
    # Kernels set `debug=True` to keep their assertions, which would also enable overflow checks.
    options = {"num_warps": request.num_warps, "sanitize_overflow": False}
    if request.num_stages is not None:
        options["num_stages"] = request.num_stages
    if request.max_registers and not torch.version.hip:
        options["maxnreg"] = request.max_registers
    args = map_leaves(get_example_value, request.args)
    return request.kernel.warmup(*args, grid=request.grid, **options)


def _get_dynamic_scalars(launcher: Launcher) -> dict[int, float]:
    """Maps the index of each scalar argument that is outside the signature to an example value."""
    return {
        index: _GENERIC_INT64 if parameter.name == "offset" else 0.5
        for index, parameter in enumerate(inspect.signature(launcher).parameters.values())
        if parameter.annotation in (Rate, Rate | None) or parameter.name == "offset"
    }


def record_launches(launcher: Launcher, args: Sequence[object]) -> list[KernelLaunch] | None:
    """Returns the launches of `launcher(*args)`, or None if they cannot be replayed."""
    dynamic_scalars, placeholders = _get_dynamic_scalars(launcher), list(args)
    specs: dict[int, TensorSpec] = {}  # one per tensor, which preserves `out is x`
    for index, arg in enumerate(args):
        if isinstance(arg, Tensor):
            placeholders[index] = specs.setdefault(id(arg), TensorSpec(index, arg))
        elif type(arg) is KeyWords:
            placeholders[index] = Placeholder(index, arg)
        elif index in dynamic_scalars and arg is not None:
            placeholders[index] = ScalarPlaceholder(index, dynamic_scalars[index])
        elif isinstance(arg, list | tuple) and _contains(tuple(arg), Tensor):
            return None
    launches = _recorder.launches = []
    try:
        launcher(*placeholders)
    except NotReplayableError:
        return None
    finally:
        _recorder.launches = None
    return launches


@functools.lru_cache(maxsize=256)
def _compile_source(source: str) -> CodeType:
    return compile(source, "<replay of a Triton launcher>", "exec")


def _drop_example_tensor(arg: object) -> object:
    """A cached plan must not keep the tensors of its first call alive."""
    return Placeholder(arg.arg_index, None) if isinstance(arg, TensorSpec) else arg


def _generate_replay(launches: list[KernelLaunch], arg_count: int) -> Launcher:
    """Generates Python source, because substituting placeholders in a loop doubles the cost."""
    constants: dict[str, object] = {}

    def bind_constant(constant: object) -> str:
        constants[name := f"constant{len(constants)}"] = constant
        return name

    def format_arg(arg: object, tensor_suffix: str) -> str:
        if isinstance(arg, TensorSpec):
            return f"arg{arg.arg_index}{tensor_suffix}"
        if isinstance(arg, Placeholder):
            return f"arg{arg.arg_index}{'[:2]' if type(arg.example) is KeyWords else ''}"
        if isinstance(arg, Float64Bits):
            return f"{bind_constant(encode_float64)}({format_arg(arg.value, tensor_suffix)})"
        if isinstance(arg, tuple) and _contains(arg, (Placeholder, Float64Bits)):
            items = "".join(f"{format_arg(item, tensor_suffix)}, " for item in arg)
            return f"{'' if type(arg) is tuple else bind_constant(type(arg))}({items})"
        return bind_constant(arg)

    compiled_launches = []
    lines = [f"def replay({', '.join(f'arg{index}' for index in range(arg_count))}):", "pass"]
    for request in filter(lambda request: math.prod(request.grid), launches):
        kernel = compile_kernel(request)
        compiled_launches.append((map_leaves(_drop_example_tensor, request), kernel))
        if kernel is request.kernel:  # interpreted
            lines.append(f"{bind_constant(kernel[request.grid])}(*{format_arg(request.args, '')})")
            continue
        bind_constant(kernel)  # Triton unloads a variant when its last reference is dropped
        driver, run = triton.runtime.driver.active, bind_constant(kernel.run)
        stream = f"{bind_constant(driver.get_current_stream)}({driver.get_current_device()})"
        # As in JITFunction.run. The launch metadata and the two profiler hooks are None.
        handles = map(bind_constant, (kernel.function, kernel.packed_metadata, None, None, None))
        args = [format_arg(arg, ".data_ptr()") for arg in request.args]
        grid = map(bind_constant, request.grid)
        lines.append(f"{run}({', '.join([*grid, stream, *handles, *args])})")
    exec(_compile_source("\n    ".join(lines)), constants)
    vars(constants["replay"])["launches"] = compiled_launches
    return constants["replay"]  # type: ignore[return-value]


def _flatten_parameters(type_: Any, arg: Any, args: Sequence[Any]) -> Iterator[KernelParameter]:
    """Yields the driver's parameters for `arg`, to which Triton's signature gives `type_`."""
    if type_ == "constexpr":
        return
    if type(arg) is Float64Bits:
        type_, arg = "fp64", arg.value
    value = args[arg.arg_index] if isinstance(arg, Placeholder) else arg
    if type(value) is KeyWords:
        yield from (KernelParameter("key_word", value, index) for index in range(2))
    elif isinstance(type_, tuple):
        for item_type, item in zip(type_, value, strict=True):
            yield from _flatten_parameters(item_type, item, args)
    elif type_.startswith("*") and isinstance(value, Tensor):
        yield KernelParameter("pointer", value)
    elif type_ in _PARAMETER_KINDS:
        yield KernelParameter(_PARAMETER_KINDS[type_], value)
    else:
        raise NotReplayableError(f"a parameter has type {type_}")


def _to_driver_launch(request: KernelLaunch, kernel: Any, args: Sequence[object]) -> DriverLaunch:
    metadata = getattr(kernel, "metadata", None)
    if (
        metadata is None
        or metadata.target.backend != "cuda"
        or metadata.num_ctas != 1
        or any(getattr(metadata, name, None) for name in _UNSUPPORTED_OPTIONS)
    ):
        raise NotReplayableError("only Triton's launcher supports this kernel")
    types = tuple(kernel.src.signature.values())
    scratch_pointers = [KernelParameter("integer", 0)] * 2  # global and profile; both are null
    driver = triton.runtime.driver.active
    return DriverLaunch(
        kernel,
        kernel.function,
        request.grid,
        metadata.num_warps * metadata.target.warp_size,
        metadata.shared,
        driver.get_current_stream,
        driver.get_current_device(),
        [*_flatten_parameters(types, request.args, args), *scratch_pointers],
    )


@functools.cache
def _get_profiler_hooks() -> object:
    """Returns the list to which profilers append, unless one has replaced the hook itself."""
    hook = triton.knobs.runtime.launch_enter_hook
    hooks = getattr(hook, "calls", hook)
    REPLAY_BLOCKERS.append(functools.partial(bool, hooks))
    return hooks


def cache_launches(launcher: Callable[P, None]) -> Callable[P, None]:
    """Wraps `launcher` with a cache of launch plans for its most recent signatures."""
    if ".".join(triton.__version__.split(".")[:2]) not in REPLAY_VERSIONS:
        return launcher
    parameters = inspect.signature(launcher)
    dynamic_scalar_bits = sum(1 << index for index in _get_dynamic_scalars(launcher))
    plans: dict[bytes | None, Launcher] = {}
    lock, profiler_hooks = threading.Lock(), _get_profiler_hooks()

    def make_plan(signature: bytes | None, args: Sequence[object]) -> Launcher:
        launches = None if signature is None else record_launches(launcher, args)
        plan = launcher if launches is None else _generate_replay(launches, len(args))
        with lock:
            if len(plans) >= MAX_PLANS:
                del plans[next(iter(plans))]
            plans[signature] = plan
        return plan

    @functools.wraps(launcher)
    def run_plan(*args: P.args, **kwargs: P.kwargs) -> None:
        if profiler_hooks:  # only Triton's dispatch calls them
            return launcher(*args, **kwargs)
        positional = parameters.bind(*args, **kwargs).args if kwargs else args
        signature = get_launch_signature(positional, dynamic_scalar_bits)
        (plans.get(signature) or make_plan(signature, positional))(*positional)

    def get_driver_launches(args: tuple[object, ...]) -> list[DriverLaunch] | None:
        """Returns the launches of a call that has just run, or None if only Triton can do them."""
        plan = plans.get(get_launch_signature(args, dynamic_scalar_bits))
        if (launches := getattr(plan, "launches", None)) is None:
            return None
        try:
            return [_to_driver_launch(request, kernel, args) for request, kernel in launches]
        except NotReplayableError:
            return None

    vars(run_plan)["get_driver_launches"] = get_driver_launches
    return run_plan
