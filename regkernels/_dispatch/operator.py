"""Derives an op's torch.library registration and autograd Functions from one typed description.

A call takes one of four dispatch paths:

    plain tensors in eager mode             the backend, inside a Function if a gradient is needed
    torch.compile                           `compute_fusible` if `should_fuse`, or the registered op
    torch.func, subclasses, dispatch modes  the registered op, inside a Function
    export, tracing, forward-mode AD,
    and torch.func under torch.compile      the reference implementation

The first path exists because the dispatcher takes several times as long as a small kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._signature import extract_tensors, get_requires_grad_if_plain
from .._torch_compat.compiler import is_graph_input
from .._torch_compat.modes import (
    is_exporting,
    is_forward_ad_enabled,
    is_intercepted,
    is_tracing,
    is_transforming,
)
from .._utils.call_recorder import record_call
from ..backends import Kernels, get_kernels
from ..version import __version__
from . import schema
from .replayed_function import make_apply_factory

if TYPE_CHECKING:
    from .._torch_compat.tensors import OpOverload

library = torch.library.Library("regkernels", "DEF")
# The overload name of every op. Inductor's disk cache identifies a custom op only by name, so this
# prevents one release from loading code that was compiled for another.
OVERLOAD_NAME = "v" + __version__.replace(".", "_")


def define_op(name: str, signature: str) -> "OpOverload":
    library.define(f"{name}.{OVERLOAD_NAME}{signature}", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(getattr(torch.ops.regkernels, name), OVERLOAD_NAME)


def register_composite_op(
    name: str, signature: str
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers a function as an op that is one node to Dynamo, and that AOTAutograd decomposes."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        op = define_op(name, signature)
        library.impl(op, function, "CompositeImplicitAutograd")
        return op

    return register


# The arguments, the outputs (a tensor if there is only one), and the values saved for backward.
Args = TypeVar("Args", bound=tuple[Any, ...])
Out = TypeVar("Out")
Saved = TypeVar("Saved")
# The output's gradient. With multiple outputs, a tuple with None for each unused output.
Grad = TypeVar("Grad")

Grads = tuple[Tensor | None, ...]
NeedsInputGrad = Sequence[bool]
Context = Any  # An autograd context, which accepts arbitrary attributes.


def should_trace_reference() -> bool:
    return is_exporting() or is_transforming()


def can_bypass_dispatcher(*tensors: Tensor | tuple[object, ...]) -> bool:
    """Returns whether a kernel can be called directly on `tensors`, which may contain records."""
    return (
        not is_compiling()
        and not is_intercepted()
        and get_requires_grad_if_plain(tensors) is not None
    )


def should_fuse(x: Tensor, fuses_on_cpu: bool) -> bool:
    """Returns whether to compile an op's fusible form for input `x`.

    The CPU kernel, including its RNG, is as fast as Inductor's elementwise loop, and three times as
    fast for 16-bit dtypes. On the CPU, fusion therefore helps only if the graph computes `x`.
    """
    if not x.is_cpu:
        return True
    return fuses_on_cpu and x.element_size() >= 4 and not is_graph_input(x)


class Operator(Generic[Args, Out]):
    """The base class of ops. Create one instance of a subclass, and call it with validated `Args`.

    The schema is derived from `Args` and `Out`. The first field of `Args` must be a tensor or a
    key, and determines the op's device.
    """

    name: ClassVar[str]
    # The kernel that a backend must have to support this op. Defaults to `name`.
    kernel: ClassVar[str] = ""
    fuses_on_cpu: ClassVar[bool] = True
    field_types: ClassVar[Mapping[str, type]] = {}

    def allocate(self, args: Args) -> Out:
        """Returns uninitialized outputs. This is also the op's fake implementation."""
        raise NotImplementedError

    def launch(self, kernels: Kernels, out: Out, args: Args) -> None:
        """Calls the backend's kernels, which write to `out`."""
        raise NotImplementedError

    def compute_reference(self, args: Args) -> Out:
        """Computes the outputs in pure PyTorch."""
        raise NotImplementedError

    def compute_fusible(self, args: Args) -> Out | None:
        """Computes the outputs with ops that Inductor fuses, or returns None to use the kernel."""
        return None

    def __init__(self) -> None:
        types = schema.get_type_arguments(type(self))
        self._args_type, out = types["Args"], types["Out"]
        self._fields = schema.get_fields(self._args_type, self.field_types)
        self._output_type = out if schema.is_record(out) else None
        self._kernel_name = self.kernel or self.name
        returns = f"({', '.join(['Tensor'] * len(out._fields))})" if self._output_type else "Tensor"
        signature = f"({schema.format_parameters(self._fields)}) -> {returns}"
        self.registered = self._functorch_op = define_op(self.name, signature)
        library.impl(
            self.registered,
            lambda *flat_args: self.run(self._unflatten(flat_args)),
            "CompositeExplicitAutograd",
        )
        torch.library.register_fake(
            self.registered,
            lambda *flat_args: self.allocate(self._unflatten(flat_args)),
            lib=library,
        )
        torch.library.register_vmap(self.registered, self._vmap, lib=library)

    def __call__(self, args: Args) -> Out:
        if is_compiling() or is_intercepted() or get_requires_grad_if_plain(args) is None:
            return self._dispatch_non_plain(args)
        return self.run(args)

    def run(self, args: Args) -> Out:
        """Computes the outputs for plain tensors, without autograd."""
        out = self.allocate(args)
        kernels = get_kernels(args[0].device, self._kernel_name)
        if kernels is None:
            self._copy_reference_outputs(out, args)
        else:
            self.launch(kernels, out, args)
        return out

    def _copy_reference_outputs(self, out: Any, args: Args) -> None:
        with torch.no_grad():
            results: Any = self.compute_reference(args)
            pairs = zip(out, results, strict=True) if self._output_type else [(out, results)]
            for tensor, result in pairs:
                tensor.data.copy_(result)  # Like a kernel, this keeps the version counter.

    def _dispatch_non_plain(self, args: Args) -> Out:
        if is_compiling():
            if should_trace_reference():
                return self.compute_reference(args)
            is_fusible = (
                is_dynamo_compiling() and type(self).compute_fusible is not Operator.compute_fusible
            )
            fused = (
                self.compute_fusible(args)
                if is_fusible and should_fuse(args[0], self.fuses_on_cpu)
                else None
            )
            return self._dispatch(args) if fused is None else fused
        if is_tracing() or is_forward_ad_enabled():
            return self.compute_reference(args)
        if is_transforming():
            return self._to_output_record(self._functorch_op(*self._flatten(args)))
        return self._dispatch_eagerly(args)

    def _dispatch(self, args: Args) -> Out:
        return self._to_output_record(self.registered(*self._flatten(args)))

    def _dispatch_eagerly(self, args: Args) -> Out:
        return self._dispatch(args)

    def _flatten(self, args: Args) -> list[object]:
        return schema.flatten(args, self._fields, args[0].device)

    def _unflatten(self, flat_args: Sequence[object]) -> Args:
        return schema.unflatten(self._args_type, self._fields, iter(flat_args))

    def _to_output_record(self, result: Any) -> Out:
        return result if self._output_type is None else self._output_type(*result)

    def _vmap(self, info: Any, in_dims: Sequence[object], *flat_args: Any) -> tuple[object, object]:
        """Calls the op once per slice, so that RNG indices equal those of an unbatched call."""
        sliced_args = [
            value.movedim(dim, 0).contiguous().unbind()
            if isinstance(dim, int)
            else [value] * info.batch_size
            for value, dim in zip(flat_args, in_dims, strict=True)
        ]
        results = [self.registered(*args) for args in zip(*sliced_args, strict=True)]
        if self._output_type is None:
            return torch.stack(results), 0
        stacked = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)


class DifferentiableOperator(Operator[Args, Out], Generic[Args, Out, Saved, Grad]):
    """An op that is differentiable in the first `grad_input_count` fields of `Args`."""

    grad_input_count: ClassVar[int] = 1

    def get_saved_state(self, args: Args, out: Out) -> Saved:
        """Returns the record for `backward`. Its tensors are passed to `save_for_backward`."""
        raise NotImplementedError

    def backward(self, saved: Saved, grad: Grad, needs_input_grad: NeedsInputGrad, /) -> Grads:
        """Returns the inputs' gradients. Trailing None values may be omitted."""
        raise NotImplementedError

    def __init__(self) -> None:
        super().__init__()
        has_multiple_outputs = self._output_type is not None

        # These are closures because compiled autograd cannot trace a bound method.
        def compute_grads(ctx: Context, tensors: Sequence[Tensor], grads: Grads) -> Grads:
            saved, needs_input_grad = ctx.record, ctx.needs_input_grad
            if tensors:
                saved = schema.put_tensors(saved, list(tensors))
            grad: Any = grads if has_multiple_outputs else grads[0]
            results = self.backward(saved, grad, needs_input_grad)
            return results + (None,) * (len(needs_input_grad) - len(results))

        def backward(ctx: Context, *grads: Any) -> Grads:
            # As in PyTorch's ops, backward can run twice if it reads no saved tensor.
            return compute_grads(ctx, ctx.saved_tensors if ctx.has_tensors else (), grads)

        def save_state(ctx: Context, args: Args, out: Out) -> Out:
            tensors: list[Tensor] = []
            ctx.record = extract_tensors(self.get_saved_state(args, out), tensors)
            ctx.has_tensors = bool(tensors)
            if tensors:
                ctx.save_for_backward(*tensors)
            return out

        def save_for_multiple_outputs(ctx: Context, args: Args, out: Out) -> Out:
            ctx.set_materialize_grads(False)
            return save_state(ctx, args, out)

        save = save_for_multiple_outputs if has_multiple_outputs else save_state

        def save_flat(ctx: Context, inputs: Sequence[object], output: object) -> None:
            save(ctx, self._unflatten(inputs), self._to_output_record(output))

        def mark_dirty(ctx: Context, x: Any, *inputs: Any) -> Out:
            ctx.mark_dirty(x)
            return save(ctx, inputs[-1], x)

        def define_function(**methods: object) -> type[torch.autograd.Function]:
            methods["backward"] = backward
            members = {k: staticmethod(v) if callable(v) else v for k, v in methods.items()}
            return type(type(self).__name__.lstrip("_"), (torch.autograd.Function,), members)

        make_apply = make_apply_factory(define_function, compute_grads)

        def wrap_in_function(run: Callable[[Args], Out]) -> Callable[..., Out]:
            """The returned callable takes the differentiable tensors, and then `Args`."""

            def forward(ctx: Context, *inputs: Any) -> Out:
                args = inputs[-1]
                return save(ctx, args, run(args))

            return make_apply(forward)

        def forward_first_output(ctx: Context, *inputs: Any) -> Tensor:
            args = inputs[-1]
            outputs: Any = save_state(ctx, args, self.run(args))
            return outputs[0]

        self._apply_direct = wrap_in_function(self.run)
        self._apply_dispatched = wrap_in_function(self._dispatch)
        self._apply_first_output = make_apply(forward_first_output)
        self._mark_dirty = make_apply(mark_dirty)
        self._functorch_op = define_function(
            forward=lambda *flat_args: self.registered(*flat_args),
            setup_context=save_flat,
            generate_vmap_rule=True,
        ).apply
        torch.library.register_autograd(
            self.registered, backward, setup_context=save_flat, lib=library
        )

    def __call__(self, args: Args) -> Out:
        if (
            is_compiling()
            or is_intercepted()
            or (requires_grad := get_requires_grad_if_plain(args)) is None
        ):
            return self._dispatch_non_plain(args)
        if not (requires_grad and torch.is_grad_enabled()):
            return self.run(args)
        out = self._apply_direct(*args[: self.grad_input_count], args)
        return out if self._output_type is None else self._to_output_record(out)

    def compute_first_output(self, args: Args) -> Tensor:
        """Returns `self(args)[0]`, for an op whose other outputs are used only in backward.

        In eager mode those are not outputs of the autograd node, which reduces its host time.
        `backward` then receives a tuple with only the first output's gradient.
        """
        outputs: Any
        if (
            is_compiling()
            or is_intercepted()
            or (requires_grad := get_requires_grad_if_plain(args)) is None
        ):
            outputs = self._dispatch_non_plain(args)
        elif requires_grad and torch.is_grad_enabled():
            return self._apply_first_output(*args[: self.grad_input_count], args)
        else:
            outputs = self.run(args)
        return outputs[0]

    def _dispatch_eagerly(self, args: Args) -> Out:
        # Save the same tensors as the direct path, because a checkpoint's forward pass and its
        # recomputation can take different paths.
        return self._to_output_record(self._apply_dispatched(*args[: self.grad_input_count], args))


class InplaceOperator(DifferentiableOperator[Args, Tensor, Saved, Tensor]):
    """An op that can write its single output to its first input."""

    def apply(self, args: Args, inplace: bool) -> Tensor:
        """If `inplace` is True, the caller must have called `check_writable` on the first input."""
        if not inplace:
            return self(args)
        x = args[0]
        if (
            is_compiling()
            or is_intercepted()
            or (requires_grad := get_requires_grad_if_plain(args)) is None
        ):
            # Under torch.compile, mark_dirty on a graph input gives an incorrect gradient.
            return x.copy_(self(args))
        kernels = get_kernels(x.device, self._kernel_name)
        # Call mark_dirty before the kernel, so that x is unmodified if autograd rejects the write.
        if requires_grad and torch.is_grad_enabled():
            self._mark_dirty(*args[: self.grad_input_count], args)
        else:
            record_call(torch.autograd.graph.increment_version, x)
        if kernels is None:
            self._copy_reference_outputs(x, args)
        else:
            self.launch(kernels, x, args)
        return x


def compute_vjp(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad_output: Tensor
) -> Grads:
    """Differentiates `function` with autograd. Unlike a kernel, this supports double backward."""
    tensor_indices = [index for index, tensor in enumerate(inputs) if tensor is not None]

    def call(*tensors: Tensor) -> Tensor:
        values = dict(zip(tensor_indices, tensors, strict=True))
        return function(*(values.get(index) for index in range(len(inputs))))

    vjp_function = torch.func.vjp(call, *(inputs[index] for index in tensor_indices))[1]
    gradients = dict(zip(tensor_indices, vjp_function(grad_output), strict=True))
    return tuple(gradients.get(index) for index in range(len(inputs)))
