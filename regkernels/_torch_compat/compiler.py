"""Private PyTorch API: Dynamo's tracer and the partitioner's annotations."""

import itertools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from .resolver import resolve_private, uses_private_api

if TYPE_CHECKING:
    from torch._dynamo.comptime import ComptimeContext

_FEATURE = "compiling a random op with torch.compile"

_get_proxy_mode = resolve_private("torch.fx.experimental.proxy_tensor.get_proxy_mode", _FEATURE)
_get_autograd_node = resolve_private("torch._C._current_autograd_node", _FEATURE)


@uses_private_api(_FEATURE)
def mark_last_randint_must_save() -> None:
    """Makes the partitioner save the output of the `randint` that was traced last, so that backward
    does not generate it again."""
    from torch._functorch import config

    if (mode := _get_proxy_mode()) is None:
        return
    graph = mode.tracer.graph
    node = graph.find_nodes(op="call_function", target=torch.ops.aten.randint.generator)[-1]
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # With a budget of exactly 0, the partitioner ignores tags and saves only the graph's inputs.
    if config.activation_memory_budget == 0:
        node.meta["memory_budget"] = 1e-12
    annotation_key = getattr(torch.fx.traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
    if node.meta.get("custom", {}).get(annotation_key) == 0:
        raise RuntimeError(
            "a region with a memory budget of 0 cannot save an RNG key, so backward would use a"
            " different mask; set a small positive budget, or pass key= from outside the compiled"
            " code"
        )


def recompute_in_backward(function: Callable[[], Tensor]) -> Tensor:
    """Calls `function`, and tags its ops so that backward recomputes them and saves no output."""
    if (mode := _get_proxy_mode()) is None:
        return function()
    nodes = mode.tracer.graph.nodes
    initial_count, result = len(nodes), function()
    for node in itertools.islice(reversed(nodes), len(nodes) - initial_count):
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        # The partitioner saves a node that feeds a checkpoint with a higher ac_graph_id.
        node.meta.setdefault("ac_graph_id", sys.maxsize)
    return result


def get_recomputing_op_name() -> str | None:
    """Returns the name of the higher-order op whose backward is rerunning its body, if any."""
    function = getattr(_get_autograd_node(), "_forward_cls", None)
    package, _, name = getattr(function, "__module__", "").rpartition(".")
    # invoke_subgraph also retraces its body, but the partitioner then keeps one RNG call.
    return name if package == "torch._higher_order_ops" and name != "invoke_subgraph" else None


@uses_private_api(_FEATURE)
def _hoist_result_node(context: "ComptimeContext") -> None:
    variable: Any = context.get_local("result")._i_will_not_complain_if_bc_breaks_VariableTracker()
    inner = outer = variable.proxy.tracer
    while outer.parent is not None and outer.source_target is torch.ops.higher_order.cond:
        outer = outer.parent
    if outer is inner:
        return
    op_node = variable.proxy.node
    (empty_node,) = op_node.args
    args = empty_node.args
    for node in empty_node, op_node:
        variable.proxy = outer.create_proxy("call_function", node.target, args, node.kwargs)
        variable.proxy.node.meta["example_value"] = node.meta["example_value"]
        args = (variable.proxy,)
    inner.graph.erase_node(op_node)
    inner.graph.erase_node(empty_node)


def hoist_out_of_cond(result: Tensor) -> Tensor:
    """Moves `result = op(torch.empty(...))` ahead of every enclosing `torch.cond`, whose backward
    reruns the branch. Call this only while Dynamo traces."""
    torch._dynamo.comptime.comptime(_hoist_result_node)
    return result


@uses_private_api(_FEATURE)
def _set_is_input_local(context: "ComptimeContext") -> None:
    from torch._dynamo.variables import ConstantVariable

    proxy: Any = context.get_local("tensor").as_proxy()
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["is_input"] = ConstantVariable.create(proxy.node.op == "placeholder")


def is_graph_input(tensor: Tensor) -> bool:
    """Returns whether `tensor` is an input of the graph. Call this only while Dynamo traces."""
    is_input = False
    torch._dynamo.comptime.comptime(_set_is_input_local)
    return is_input
