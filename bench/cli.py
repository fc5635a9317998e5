"""Command-line options that the benchmarks share."""

import argparse
from pathlib import Path

import torch


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def create_parser(
    name: str, description: str | None, rounds: int, *, cpu_only: bool = False
) -> argparse.ArgumentParser:
    """Creates the parser of `python -m bench.<name>`, with --rounds, --json and --device."""
    program = "python -m bench" if name == "bench" else f"python -m bench.{name}"
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("--rounds", type=int, default=rounds, help="timing rounds")
    parser.add_argument("--json", type=Path, default=Path(f"build/{name}.json"), help="output file")
    if not cpu_only:
        parser.add_argument("--device", choices=["cpu", "cuda"], default=get_default_device())
    return parser


def add_filter_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-k", "--filter", default="", help="regular expression that selects names")


def print_target_results(results: dict[str, bool]) -> None:
    for description, is_met in results.items():
        print(f"  {'met' if is_met else 'MISSED':10}{description}", flush=True)
