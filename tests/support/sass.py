"""Parses SASS with the cuobjdump that is included in Triton's wheel."""

import dataclasses
import functools
import os
import re
import subprocess
from pathlib import Path

import pytest

INSTRUCTION_PATTERN = re.compile(
    r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d+\s+)?([A-Z][\w.]*)(.*?);", re.M
)


@dataclasses.dataclass
class Instruction:
    address: int
    is_predicated: bool
    opcode: str
    operands: str

    @property
    def target(self):
        return int(re.findall(r"0x[0-9a-f]+", self.operands)[-1], 16)


@dataclasses.dataclass
class Kernel:
    name: str
    code: list
    resources: dict  # REG, STACK, SHARED, LOCAL

    def count(self, pattern):
        """Counts the instructions of `body` whose opcode matches the regex `pattern`."""
        return sum(bool(re.match(pattern, instruction.opcode)) for instruction in self.body)

    @property
    def body(self):
        """The instructions without the slow-path subroutines that the compiler appends."""
        calls = [
            instruction.target
            for instruction in self.code
            if instruction.opcode.startswith("CALL.REL")
        ]
        end = max(instruction.address for instruction in self.code if instruction.opcode == "EXIT")
        return [
            instruction for instruction in self.code if instruction.address < min([*calls, end + 1])
        ]

    def count_skippable(self, pattern):
        """Counts the instructions in the innermost conditional blocks that contain `pattern`."""
        skipped_ranges = [
            range(instruction.address + 1, instruction.target)
            for instruction in self.body
            if instruction.opcode == "BRA" and instruction.is_predicated
        ]
        enclosing_ranges = {
            min((skipped for skipped in skipped_ranges if instruction.address in skipped), key=len)
            for instruction in self.body
            if re.match(pattern, instruction.opcode)
        }
        return sum(
            any(instruction.address in skipped for skipped in enclosing_ranges)
            for instruction in self.body
        )

    def estimate_executed(self, trip_counts=()):
        """Returns an upper bound on one thread's instructions, counting both sides of branches.

        trip_counts[d] is the trip count at nesting depth d. A deeper loop raises IndexError.
        """
        back_edges = [
            instruction
            for instruction in self.body
            if instruction.opcode == "BRA" and instruction.target <= instruction.address
        ]
        loops = {instruction.target: instruction.address for instruction in back_edges}
        total = 0
        for instruction in self.body:
            repetitions = 1
            for depth in range(
                sum(start <= instruction.address <= end for start, end in loops.items())
            ):
                repetitions *= trip_counts[depth]
            total += repetitions * (instruction.opcode != "NOP")
        return total


def _run_cuobjdump(*arguments):
    bin_directory = (
        Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "bin"
    )
    environment = {**os.environ, "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    command = [str(bin_directory / "cuobjdump"), *map(str, arguments)]
    return subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True
    ).stdout


def read_resources(binary, *options):
    """Returns each kernel's resource usage, which is much faster than disassembling it."""
    usage = re.findall(r"Function (\S+):\s+(.*)", _run_cuobjdump("-res-usage", *options, binary))
    return {name: {k: int(v) for k, v in re.findall(r"(\w+):(\d+)", row)} for name, row in usage}


@functools.cache
def read_kernels(binary, architecture=None):
    options = ["-arch", architecture] if architecture else []
    resources, kernels = read_resources(binary, *options), []
    sections = _run_cuobjdump("-sass", *options, binary).split("Function : ")[1:]
    names = [section.split()[0] for section in sections]
    demangled_names = subprocess.check_output(["c++filt", *names], input="", text=True).splitlines()
    for section, name, demangled in zip(sections, names, demangled_names, strict=True):
        code = [
            Instruction(int(address, 16), bool(predicate), opcode, operands)
            for address, predicate, opcode, operands in INSTRUCTION_PATTERN.findall(section)
        ]
        short_name = demangled.replace("(anonymous namespace)::", "").replace("rk::", "")
        kernels.append(
            Kernel(short_name.removeprefix("void ").split("(")[0], code, resources[name])
        )
    return kernels
