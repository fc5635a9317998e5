"""Runs the Triton kernels that Inductor generates on CPU tensors, in Triton's interpreter.

Inductor's Triton and C++ code generators differ in integer widths and casts, so a test of the C++
code does not cover the code that a GPU runs.
"""

import ast
import contextlib
import inspect
import math
import re
import runpy
import types
from unittest import mock

import numpy as np
import torch
from scipy import special

from regkernels._dispatch import operator

MAX_BLOCK_SIZE = 1024
SCALAR_DTYPES = {"i32": "int32", "i64": "int64", "fp32": "float32", "fp64": "float64"}
# The interpreter has no libdevice.
LIBDEVICE_FUNCTIONS = {
    "cos": np.cos,
    "erf": special.erf,
    "exp": np.exp,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "log": np.log,
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}


def make_libdevice():
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def wrap(function):
        def call(x, *others):
            result = function(*(operand.handle.data for operand in (x, *others)))
            dtype = tl.int1 if result.dtype == bool else x.dtype
            result_type = tl.block_type(dtype, x.type.shape) if x.type.is_block() else dtype
            return tl.tensor(TensorHandle(result, dtype), result_type)

        return call

    return types.SimpleNamespace(**{name: wrap(f) for name, f in LIBDEVICE_FUNCTIONS.items()})


class InterpretedKernel:
    """Replaces the autotuner that Inductor's wrapper code launches with `run`."""

    def __init__(self, source, directory):
        module = ast.parse(source)
        *_, function = (node for node in module.body if isinstance(node, ast.FunctionDef))
        del function.decorator_list[:-1]  # keeps triton.jit
        # The interpreter types a scalar argument by its value; a GPU uses the declared signature.
        for name, dtype in re.findall(r"'(\w+)': '(i32|i64|fp32|fp64)'", source):
            cast = f"{name} = tl.full([], {name}, tl.{SCALAR_DTYPES[dtype]})"
            function.body.insert(0, ast.parse(cast).body[0])
        module.body = [node for node in module.body if not isinstance(node, ast.Expr)]  # driver
        path = directory / f"kernel_{len(list(directory.iterdir()))}.py"
        path.write_text(ast.unparse(module))
        self.kernel = runpy.run_path(str(path))[function.name]
        self.kernel.fn.__globals__["libdevice"] = make_libdevice()

    def run(self, *args, stream=None):
        names = list(inspect.signature(self.kernel.fn).parameters)
        values, grid = dict(zip(names[: len(args)], args, strict=True)), []
        for block in names[len(args) :]:
            count = values[f"{block.removesuffix('BLOCK').lower()}numel"]
            values[block] = min(2 ** math.ceil(math.log2(count)), MAX_BLOCK_SIZE)
        for axis in "xyz":
            if f"{axis}numel" in values:
                block_size = values.get(f"{axis.upper()}BLOCK", 1)
                grid.append(math.ceil(values[f"{axis}numel"] / block_size))
        self.kernel[tuple(grid)](**values)


@contextlib.contextmanager
def interpret_inductor_kernels(directory):
    """Compiles CPU graphs as on a GPU. Yields a list that collects the kernels' source code."""
    sources = []

    def load_kernel(self, name, source, device_str=None):
        sources.append(source)
        return InterpretedKernel(source, directory)

    with (
        mock.patch.object(operator, "should_fuse", lambda *_: True),
        mock.patch("torch._inductor.async_compile.AsyncCompile.triton", load_kernel),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="interpreter"),
        torch._inductor.config.patch(cpu_backend="triton", compile_threads=1, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield sources
