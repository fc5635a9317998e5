"""Counts the kernels that Inductor generates for a training step, and their memory traffic.

No kernel is compiled or run. For "cuda" the step is traced on the CPU, because autograd needs a
real device, and its graphs are lowered to Triton with fake tensors and a mocked H100.
"""

import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from regkernels._dispatch import operator

from . import timing

_H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)


class Traffic(NamedTuple):
    """Totals over the forward and backward graphs."""

    moved_bytes: int
    saved_bytes: int
    kernel_count: int  # Generated kernels and library calls.
    code: str


class _LoweredGraph(NamedTuple):
    moved_bytes: int
    kernel_count: int
    code: str


@contextlib.contextmanager
def _mock_gpu() -> Iterator[None]:
    return_values = {
        "torch.cuda.get_device_properties": _H100,
        "torch.cuda.get_device_capability": (_H100.major, _H100.minor),
        "torch.cuda.current_device": 0,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "absent",
        "torch._inductor.scheduler.BaseSchedulerNode.get_estimated_runtime": 0.0,
    }
    with contextlib.ExitStack() as patches:
        for name, return_value in return_values.items():
            patches.enter_context(mock.patch(name, return_value=return_value))
        patches.enter_context(
            mock.patch.object(CudaInterface, "get_device_properties", return_value=_H100)
        )
        # A worker pool would start compiling each kernel as soon as it is generated.
        patches.enter_context(torch._inductor.config.patch(compile_threads=1))
        yield


def _lower_graph(traced: GraphModule, device: torch.device, is_backward: bool) -> _LoweredGraph:
    graph, shape_env = GraphModule(traced, copy.deepcopy(traced.graph)), ShapeEnv()
    for node in graph.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: device if isinstance(arg, torch.device) else arg
        )
    examples = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    fake = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    with fake, V.set_fake_mode(fake), V.set_debug_handler(DebugContext()), torch.no_grad():
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in examples
        ]
        compile_fx.view_to_reshape(graph)
        FakeTensorProp(graph, fake).propagate_dont_convert_inputs(*inputs)
        compile_fx._recursive_post_grad_passes(graph)
        compile_fx.record_original_output_strides(graph)
        lowering = GraphLowering(graph, inputs, shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            code = lowering.codegen()[0].value
            nodes = lowering.scheduler.nodes
            node_bytes = [node.get_read_write_buffers_sizes() for node in nodes]
    is_launched = [
        size > 0 and not isinstance(node, scheduler.NopKernelSchedulerNode)
        for node, size in zip(nodes, node_bytes, strict=True)
    ]
    return _LoweredGraph(sum(node_bytes), sum(is_launched), code)


def _allocate_outputs(graph: GraphModule) -> object:
    """Allocates uninitialized outputs that alias each other as the graph's real outputs would."""
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def allocate_output(node: torch.fx.Node) -> Tensor:
        example = node.meta["val"]
        fake = example.untyped_storage()
        storage = storages.setdefault(fake, torch.UntypedStorage(fake.nbytes()))
        return torch.empty(0, dtype=example.dtype).set_(
            storage, example.storage_offset(), example.shape, example.stride()
        )

    return torch.fx.node.map_arg(graph.graph.output_node().args[0], allocate_output)


def force_gpu_fusion() -> contextlib.AbstractContextManager[object]:
    return mock.patch.object(operator, "should_fuse", lambda x, on_cpu: True)


def measure_traffic(function: Callable[[Tensor], Tensor], x: Tensor, target: str) -> Traffic:
    """`function` and `x` are on the CPU, and `target` is "cpu" or "cuda"."""
    graphs: list[GraphModule] = []

    def capture_graph(graph: GraphModule, inputs: object, **options: object) -> object:
        graphs.append(graph)
        return make_boxed_func(lambda *_: _allocate_outputs(graph))

    def compile_graph(graph: GraphModule, inputs: list[Tensor]) -> object:
        return compile_fx.compile_fx(graph, inputs, capture_graph, decompositions=decompositions)  # type: ignore[arg-type]

    decompositions = dict(compile_fx.select_decomp_table())
    if target == "cuda":  # Inductor decomposes bernoulli on every device except the CPU.
        decompositions[torch.ops.aten.bernoulli.p] = lambda x, p: (torch.rand_like(x) < p).to(
            x.dtype
        )
    torch.compiler.reset()
    compiled = torch.compile(function, backend=compile_graph, fullgraph=True, dynamic=False)
    outputs: list[Tensor] = []
    fusion_context = force_gpu_fusion() if target == "cuda" else contextlib.nullcontext()
    with fusion_context, torch._functorch.config.patch(enable_autograd_cache=False):
        saved = timing.measure_saved_bytes(lambda: outputs.append(compiled(x)))
        if outputs[0].requires_grad:
            outputs[0].backward(torch.ones_like(outputs[0]))
    device = torch.device("cuda", 0) if target == "cuda" else torch.device("cpu")
    with _mock_gpu() if target == "cuda" else contextlib.nullcontext():
        passes = [_lower_graph(graph, device, index > 0) for index, graph in enumerate(graphs)]
    return Traffic(
        moved_bytes=sum(lowered.moved_bytes for lowered in passes),
        saved_bytes=saved,
        kernel_count=sum(lowered.kernel_count for lowered in passes),
        code="\n".join(lowered.code for lowered in passes),
    )
