"""Each backend implements exactly the kernels of the contract, with the same parameter names."""

import inspect
import re
import runpy

import pytest
import torch

import regkernels as rk
from regkernels.backends import contract, cpu_kernels, loading

from .support.backends import ROOT, load_test_module

generator = runpy.run_path(str(ROOT / "csrc" / "python" / "generate_bindings.py"))


def get_declared_parameters(protocol):
    return {
        name: list(inspect.signature(method).parameters)[1:]
        for name, method in inspect.getmembers(protocol, inspect.isfunction)
        if not name.startswith("_")
    }


def get_bound_parameters(module):
    """pybind11 writes each signature into the function's docstring."""
    return {
        name: re.findall(r"(\w+): ", function.__doc__.splitlines()[0])
        for name, function in inspect.getmembers(module, callable)
        if not name.startswith("_") and name != "get_unavailable_reason"
    }


@pytest.mark.parametrize("instruction_set", loading.get_supported_instruction_sets())
def test_cpu_bindings_match_contract(instruction_set):
    module = loading.load_cpu(instruction_set)
    assert get_bound_parameters(module) == get_declared_parameters(contract.CpuKernels)


def test_cuda_bindings_match_contract():
    module = loading.load_cuda() or load_test_module("_cuda_host")
    assert get_bound_parameters(module) == get_declared_parameters(contract.MultiTensorKernels)


def test_triton_launchers_match_contract():
    pytest.importorskip("triton")
    kernels = loading.load_triton()
    parameters = {
        name: list(inspect.signature(getattr(kernels, name)).parameters) for name in kernels.__all__
    }
    assert parameters == get_declared_parameters(contract.TritonKernels)


@pytest.mark.parametrize(
    "pattern, protocol",
    [("cpu/*.cpp", contract.CpuKernels), ("cuda/*.cu", contract.MultiTensorKernels)],
    ids=["cpu", "cuda"],
)
def test_cpp_definitions_use_contract_parameter_names(pattern, protocol):
    """The compiler checks only types, so it accepts two swapped parameters of the same type."""
    source = "".join(path.read_text() for path in (ROOT / "csrc").glob(pattern))
    source = re.sub(r"/\* | \*/", "", source)  # the names of unused parameters
    expected = get_declared_parameters(protocol)
    defined = {
        name: re.findall(r"(\w+)(?:,|$)", parameters)
        for name, parameters in re.findall(
            r"^void (\w+)\(\s*Context\b.*?,([^{;]*)\) {", source, re.M
        )
        if name in expected
    }
    assert defined.keys() == expected.keys()
    for kernel, names in defined.items():
        for name, expected_name in zip(names, expected[kernel], strict=True):
            assert name in (expected_name, "Tensor"), kernel  # an unused tensor may be unnamed


@pytest.mark.parametrize(
    "parameters, message",
    [
        ("out: Tensor, size: complex", "parameter size of scale must be annotated .* got complex"),
        ("out: Tensor, size", "parameter size of scale must be annotated .* got None"),
        ("out: Tensor, size: int = 1", "scale must have only required positional parameters"),
        ("size: int, out: Tensor", "first parameter of scale must be an output Tensor"),
    ],
)
def test_generator_rejects_unsupported_signature(parameters, message):
    source = f"class Kernels:\n    def scale(self, {parameters}) -> None: ..."
    with pytest.raises(TypeError, match=message):
        generator["parse_contract"](source, ("Kernels",))


def test_generator_ignores_triton_kernels_and_preserves_unchanged_files(tmp_path):
    source = (ROOT / "regkernels" / "backends" / "contract.py").read_text()
    contract_file, output_directory = tmp_path / "contract.py", tmp_path / "generated"

    def generate(text):
        contract_file.write_text(text)
        generator["generate_files"](contract_file, output_directory)
        return {
            path: (path.stat().st_mtime_ns, path.read_text()) for path in output_directory.iterdir()
        }

    expected = generate(source)
    assert len(expected) == 6
    assert generate(source + "    def triton_only(self, value: complex) -> None: ...\n") == expected


def test_backends_reject_unknown_activation():
    x, key = torch.ones(8), rk.new_key(0)
    for kernels in filter(None, (cpu_kernels, loading.load_triton())):
        with pytest.raises(ValueError, match="activation"):
            kernels.apply_fused_dropout(
                x, x, None, None, None, "tanh", False, key, 0.5, (), (), 0, True
            )
    assert (x == 1).all()
