"""Counts the launches, bytes moved and peak memory of `bench.gpu_steps`' steps, with no GPU.

A step runs on CPU tensors, with the Triton backend's dispatch. No kernel runs, and neither does a
PyTorch op on large floating-point tensors. Each PyTorch op counts as one launch, and each tensor
argument or result as one pass. Attention counts as regkernels' in every variant.
"""

import collections
import contextlib
import importlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from regkernels._torch_compat import modes
from regkernels.backends import loading
from regkernels.ops.attention import compute_attention

from . import cli, recording
from .gpu_models import MODELS, BuildOptions, build_step
from .measure import Row, write_results
from .training import enable_regkernels

_MAX_COMPUTED_SIZE = 2**18  # T5 computes indices from a float tensor of this size.


def _list_tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _count_bytes(tensor: Tensor) -> int:
    """An expanded dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.itemsize


def _allocate_like(device: str) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def _skip_computation(op: Any, args: Any, kwargs: Any) -> object:
    """Returns results with the right metadata and uninitialized values."""
    if op._schema.is_mutable and len(op._schema.returns) <= 1:
        return kwargs.get("out", args[0]) if op._schema.returns else None
    args, kwargs = pytree.tree_map_only(Tensor, _allocate_like("meta"), (args, kwargs))
    results = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    if "convolution" in op.name() and args[0].is_contiguous(memory_format=torch.channels_last):
        results = pytree.tree_map_only(Tensor, _to_channels_last, results)  # as cuDNN's are
    return pytree.tree_map_only(Tensor, _allocate_like("cpu"), results)


class TrafficCounter(TorchDispatchMode):
    """A dispatch mode, and a stub of the Triton backend's module."""

    def __init__(self) -> None:
        super().__init__()
        self.launch_counts: collections.Counter[str] = collections.Counter()
        self.moved_bytes: collections.Counter[str] = collections.Counter()
        self.live_bytes = self.peak_bytes = 0

    def _add_launches(self, name: str, count: int, tensors: list[Tensor]) -> None:
        self.launch_counts[name] += count
        self.moved_bytes[name] += sum(map(_count_bytes, tensors))

    def _add_live_bytes(self, byte_count: int) -> None:
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.is_view or name == "_unsafe_view":
            return op(*args, **kwargs)
        inputs = _list_tensors((args, kwargs))
        is_skipped = name in ("mm", "addmm") or any(
            x.is_floating_point() and x.numel() > _MAX_COMPUTED_SIZE for x in inputs
        )
        result = _skip_computation(op, args, kwargs) if is_skipped else op(*args, **kwargs)
        outputs = _list_tensors(result)
        for output in () if op._schema.is_mutable else outputs:
            storage = output.untyped_storage()
            self._add_live_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_live_bytes, -storage.nbytes())
        if "empty" not in name:
            reads_inputs = not (name.startswith("new_") or name.endswith("_like"))
            self._add_launches(name, 1, inputs * reads_inputs + outputs)
        return result

    def __getattr__(self, name: str) -> Callable[..., None]:
        launcher = inspect.unwrap(getattr(loading.load_triton(), name))
        record_launches = importlib.import_module("regkernels._triton.launching").record_launches

        def count_launches(*args: object) -> None:
            launches = record_launches(launcher, args)
            self._add_launches(f"rk.{name}", len(launches or [name]), _list_tensors(args))

        return count_launches


def _run_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    args = query, key, value, attn_mask, dropout_p, bool(is_causal), scale, enable_gqa
    return compute_attention(*args, None)


@contextlib.contextmanager
def count_traffic() -> Iterator[TrafficCounter]:
    counter = TrafficCounter()
    with (
        # Otherwise ops would take their path for dispatch modes, which fuses less.
        mock.patch.object(modes, "_count_dispatch_modes", int),
        mock.patch.object(F, "scaled_dot_product_attention", _run_attention),
        recording.emulate_gpu_dispatch(counter),
        counter,
    ):
        yield counter


def measure_variant(name: str, options: BuildOptions, top_count: int) -> Row:
    with enable_regkernels() if options.variant != "none" else contextlib.nullcontext():
        with TrafficCounter():  # skips the initialization of the weights
            step = build_step(name, options, "cpu")
        for _ in range(2):  # The first step allocates the optimizer's state.
            with count_traffic() as counter:
                step()
    return {
        "launch_count": counter.launch_counts.total(),
        "moved_mib": round(counter.moved_bytes.total() / 2**20),
        "peak_mib": round(counter.peak_bytes / 2**20),
        "top_ops": [
            f"{byte_count / 2**20:10.0f} MiB{counter.launch_counts[op]:5}x {op}"
            for op, byte_count in counter.moved_bytes.most_common(top_count)
        ],
    }


def main() -> None:
    parser = cli.create_parser("step_traffic", __doc__, rounds=1, cpu_only=True)
    default_models = [name for name, spec in MODELS.items() if spec.max_time_ratio]
    parser.add_argument("--only", choices=MODELS, nargs="+", default=default_models)
    parser.add_argument("--top-ops", type=int, default=0, metavar="N", help="list the N largest")
    parser.add_argument("--dry-run", action="store_true", help="use tiny sizes")
    options, rows = parser.parse_args(), []
    for name in options.only:
        variants = {}
        for variant in "none", MODELS[name].variants[-1]:
            build_options = BuildOptions(variant, False, options.dry_run)
            variants[variant] = measure_variant(name, build_options, options.top_ops)
            top_ops = variants[variant].pop("top_ops")
            print(f"{name:12}{variant:8}{variants[variant]}", *top_ops, sep="\n", flush=True)
        rows.append({"model": name, "variants": variants})
        write_results(options.json, "cpu", rows)


if __name__ == "__main__":
    main()
