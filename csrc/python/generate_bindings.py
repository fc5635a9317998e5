"""Generates the C++ declarations and pybind11 bindings of the kernels from the kernel contract.

Usage: generate_bindings.py CONTRACT_FILE OUTPUT_DIRECTORY

The contract is parsed and not imported, because an isolated build has no torch.
"""

import ast
import sys
from pathlib import Path
from typing import NamedTuple

# From an annotation in the contract to a C++ parameter type. casters.h converts the arguments.
CPP_TYPES = {
    "Tensor": "Tensor",
    "Tensor | None": "OptionalTensor",
    "Sequence[Tensor]": "const std::vector<Tensor>&",
    "Key": "Key",
    "Key | None": "OptionalKey",
    "Rate": "Probability",
    "FloatOrTensor": "ScalarOrTensor",
    "FloatOrTensor | None": "std::optional<ScalarOrTensor>",
    "Order": "const IntArray&",
    "Strides": "const IntArray&",
    "Sequence[int]": "const IntArray&",
    "Sequence[float]": "const DoubleArray&",
    "Offset": "int64_t",
    "int": "int64_t",
    "int | None": "std::optional<int64_t>",
    "float": "double",
    "bool": "bool",
    "str": "const std::string&",
    "Activation": "const std::string&",
}

# The contract classes whose kernels each header declares.
HEADER_CLASSES = {
    "kernels": ("CudaKernels",),
    "cpu_kernels": ("Kernels", "CpuKernels"),
    "cuda_kernels": ("MultiTensorKernels",),
}

BANNER = "// Generated from regkernels/backends/contract.py, which documents these kernels.\n"


class Signature(NamedTuple):
    name: str
    parameter_types: dict[str, str]  # from parameter name to C++ type


def parse_signature(method: ast.FunctionDef) -> Signature:
    if method.args.kwonlyargs or method.args.defaults or method.args.vararg or method.args.kwarg:
        raise TypeError(f"{method.name} must have only required positional parameters")
    parameter_types = {}
    for parameter in method.args.args[1:]:
        annotation = ast.unparse(parameter.annotation) if parameter.annotation else None
        if annotation not in CPP_TYPES:
            raise TypeError(
                f"parameter {parameter.arg} of {method.name} must be annotated with one of "
                f"{list(CPP_TYPES)}, got {annotation}"
            )
        parameter_types[parameter.arg] = CPP_TYPES[annotation]
    if list(parameter_types.values())[:1] not in (["Tensor"], [CPP_TYPES["Sequence[Tensor]"]]):
        raise TypeError(f"the first parameter of {method.name} must be an output Tensor")
    return Signature(method.name, parameter_types)


def parse_contract(source: str, class_names: tuple[str, ...]) -> list[Signature]:
    classes = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
    members = [member for name in class_names for member in classes[name].body]
    return [parse_signature(member) for member in members if isinstance(member, ast.FunctionDef)]


def format_declarations(signatures: list[Signature]) -> str:
    lines = ["#pragma once", '#include "core/arguments.h"', "namespace rk {"]
    for name, parameter_types in signatures:
        parameters = (f"{cpp_type} {parameter}" for parameter, cpp_type in parameter_types.items())
        lines.append(f"void {name}(Context context, {', '.join(parameters)});")
    return "\n".join([*lines, "}  // namespace rk\n"])


def format_bindings(signatures: list[Signature]) -> str:
    """Returns statements to include in a function that has a pybind11 `module` in scope."""
    lines = []
    for name, parameter_types in signatures:
        parameters = ", ".join(f'"{parameter}"' for parameter in parameter_types)
        lines.append(f'bind_kernel(module, "{name}", {name}, {parameters});\n')
    return "".join(lines)


def write_if_changed(path: Path, text: str) -> None:
    """Preserves the timestamp of an unchanged file, so that its dependents are not recompiled."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def generate_files(contract_file: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for stem, class_names in HEADER_CLASSES.items():
        signatures = parse_contract(contract_file.read_text(encoding="utf-8"), class_names)
        write_if_changed(output_directory / f"{stem}.h", BANNER + format_declarations(signatures))
        write_if_changed(
            output_directory / f"bind_{stem}.inc", BANNER + format_bindings(signatures)
        )


if __name__ == "__main__":
    generate_files(Path(sys.argv[1]), Path(sys.argv[2]))
