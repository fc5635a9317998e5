"""Inspection of autograd graphs."""


def get_backward_node_names(out):
    """Returns the names of all autograd nodes that are reachable from `out`."""
    seen, stack = set(), [out.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return [node.name() for node in seen]
