"""Sweeps the attention kernels' tiles on this GPU, and finds the sizes where they beat PyTorch.

With --write it stores both in regkernels/backends/attention_config.json, under this architecture.
"""

import concurrent.futures
import functools
import json
import math
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from triton.errors import TritonError

import regkernels as rk
from regkernels.backends.attention_config import (
    CONFIG,
    CONFIG_PATH,
    MaskType,
    Tile,
    Tiles,
    get_case_name,
    select_tiles,
)
from regkernels.ops import attention_gpu

from . import cli, measure, timing
from .attention import RATE, SHAPES, Shape, run_triton_attention

MASK_TYPES: tuple[MaskType, ...] = "none", "causal", "boolean", "bias"
WIDTHS = 64, 128, 32, 80, 96
# (length, number of scores), by increasing size.
SIZES = [(length, 2**power) for power in (24, 26, 28) for length in (208, 1024)]


def get_candidates(kernel: str, width: int) -> list[Tile]:
    """Returns tiles as (outer block, inner block, warps, stages, registers); registers below 255
    let more programs share a multiprocessor, which overlaps their softmax and their products."""
    tiles = [(64, 64, 4, 2, 0), (64, 64, 4, 3, 0), (64, 32, 4, 3, 0), (128, 64, 8, 3, 0)]
    tiles += [(64, 64, 4, 2, 168), (64, 32, 4, 3, 168), (128, 32, 8, 3, 0)]
    if kernel == "forward":
        tiles += [(64, 128, 4, 2, 0), (128, 128, 8, 3, 0), (128, 64, 8, 2, 128)]
    if width <= 64:
        tiles += [(64, 64, 4, 3, 168), (64, 32, 4, 3, 128)]
        if kernel != "grad_key_value":
            tiles += [(64, 64, 4, 3, 128), (128, 64, 8, 3, 128), (128, 64, 4, 3, 0)]
    if kernel == "grad_key_value":
        return [Tile(inner, outer, *options) for outer, inner, *options in tiles]
    return [Tile(*tile) for tile in tiles]


def get_tuning_shapes(mask_type: MaskType, width: int) -> list[Shape]:
    shapes = [s for s in SHAPES.values() if (s.mask_type, s.width) == (mask_type, width)]
    return shapes or [Shape(8, 16, 1024, width, mask_type)]


def use_tiles(tiles: Tiles) -> Any:
    return mock.patch.object(attention_gpu, "_select_tiles", lambda args: tiles)


@functools.lru_cache(maxsize=5)
def create_calls(shape: Shape) -> tuple[Callable[[], object], Callable[[], object]]:
    """Returns calls of the forward and the backward operator, with no autograd."""
    query, key, value, *masks = (tensor.detach() for tensor in shape.create_inputs("cuda"))
    bias, mask = (masks[0] if shape.mask_type == name else None for name in ("bias", "boolean"))
    causal = "upper_left" if shape.mask_type == "causal" else ""
    args = attention_gpu.GpuAttentionArgs(
        query, key, value, bias, mask, RATE, rk.new_key(0, device="cuda"), True, causal, None
    )
    with use_tiles(select_tiles(0, shape.mask_type, shape.width, True)):
        saved = attention_gpu.GpuAttentionSaved(args, attention_gpu.gpu_attention_op(args))
    backward_args = attention_gpu.GpuAttentionBackwardArgs(value, saved, bias is not None)
    return (
        lambda: attention_gpu.gpu_attention_op(args),
        lambda: attention_gpu.gpu_attention_backward_op(backward_args),
    )


def time_tile(shape: Shape, kernel: str, tile: Tile, repeat_count: int = 5) -> float:
    """Returns the device seconds of the pass that has `kernel`, with default tiles elsewhere."""
    call = create_calls(shape)[kernel != "forward"]
    with use_tiles(select_tiles(0, shape.mask_type, shape.width, True)._replace(**{kernel: tile})):
        try:
            call()
        except TritonError:  # too much shared memory, or too few registers
            return math.inf
        return timing.time_on_gpu(call, repeat_count).device if repeat_count else 0.0


def compile_tile(shape: Shape, kernel: str, tile: Tile) -> None:
    time_tile(shape, kernel, tile, 0)


def iterate_jobs(cases: list[tuple[MaskType, int]]) -> Iterator[tuple[Shape, str, Tile]]:
    for mask_type, width in cases:
        for shape in get_tuning_shapes(mask_type, width):
            for kernel in Tiles._fields:
                yield from ((shape, kernel, tile) for tile in get_candidates(kernel, width))


def compile_tiles(shape: Shape, tiles: Tiles) -> None:
    with use_tiles(tiles):
        inputs = shape.create_inputs("cuda")
        measure.create_timed_call(shape.bind(run_triton_attention), [inputs], True)()


def get_size_shapes(mask_type: MaskType, width: int) -> list[Shape]:
    return [
        Shape(max(round(size / length**2 / 8), 1), 8, length, width, mask_type)
        for length, size in SIZES
    ]


def find_best_tiles(mask_type: MaskType, width: int, rows: list[dict[str, Any]]) -> Tiles:
    """Minimizes the geometric mean of the case's shapes, and appends each timing to `rows`."""
    shapes, best_tiles = get_tuning_shapes(mask_type, width), []
    for kernel in Tiles._fields:
        times = {
            tile: [round(time_tile(shape, kernel, tile) * 1e6, 1) for shape in shapes]
            for tile in get_candidates(kernel, width)
        }
        best_tiles.append(min(times, key=lambda tile: math.prod(times[tile])))
        case = get_case_name(mask_type, width)
        rows += [{"case": case, "kernel": kernel, "tile": t, "us": us} for t, us in times.items()]
    return Tiles(*best_tiles)


def find_min_faster_size(
    mask_type: MaskType, width: int, rounds: int, rows: list[dict[str, Any]]
) -> int | None:
    """Returns the smallest number of scores from which forward and backward always take less wall
    time, host included, than PyTorch's default backend."""
    max_slower_size = 0
    for shape, (_, size) in zip(get_size_shapes(mask_type, width), SIZES, strict=True):
        inputs = shape.create_inputs("cuda")
        functions: dict[str, Callable[..., torch.Tensor]] = {
            "rk": run_triton_attention,
            "pytorch": F.scaled_dot_product_attention,
        }
        calls = {
            name: measure.create_timed_call(shape.bind(f), [inputs], True)
            for name, f in functions.items()
        }
        timings = timing.time_interleaved(calls, True, rounds, round_seconds=0.003)
        wall, device = (
            getattr(timings["pytorch"], clock) / getattr(timings["rk"], clock)
            for clock in ("wall", "device")
        )
        rows.append({"shape": shape, "speedup": round(wall, 2), "device_speedup": round(device, 2)})
        max_slower_size = size if wall < 1 else max_slower_size
    return next((size for _, size in SIZES if size > max_slower_size), None)


def format_config(config: dict[str, dict[str, Any]]) -> str:
    """One line for each case."""
    sections = (
        f'"{name}": {{\n'
        + ",\n".join(f'  "{case}": {json.dumps(entry)}' for case, entry in section.items())
        + "\n}"
        for name, section in config.items()
    )
    return "{" + ", ".join(sections) + "}\n"


def main() -> None:
    parser = cli.create_parser("tune_attention", __doc__, rounds=3)
    cli.add_filter_option(parser)
    parser.add_argument("--write", action="store_true", help="update attention_config.json")
    parser.add_argument("--only", choices=["tiles", "sizes"], help="keep the other half as it is")
    options = parser.parse_args()
    cases = [
        (mask_type, width)
        for width in WIDTHS
        for mask_type in MASK_TYPES
        if re.search(options.filter, get_case_name(mask_type, width))
    ]
    if options.device == "cpu":
        print(f"A GPU would time {sum(1 for _ in iterate_jobs(cases))} tiles in {len(cases)} cases")
        return
    architecture = attention_gpu.get_architecture(torch.device("cuda", 0))
    section = CONFIG.setdefault(f"sm_{architecture}", {})
    rows: list[dict[str, Any]] = []

    def save_results() -> None:
        measure.write_results(options.json, "cuda", rows, config=section)
        if options.write:
            CONFIG_PATH.write_text(format_config(CONFIG))

    # Workers fill Triton's cache on disk, and are idle while this process times.
    context, worker_count = multiprocessing.get_context("spawn"), min(os.cpu_count() or 1, 16)
    with concurrent.futures.ProcessPoolExecutor(worker_count, context) as pool:
        if options.only != "sizes":
            list(pool.map(compile_tile, *zip(*iterate_jobs(cases), strict=True), chunksize=9))
            for case in cases:
                entry = section.setdefault(get_case_name(*case), {"min_faster_size": None})
                entry["tiles"] = find_best_tiles(*case, rows)
                save_results()
        if options.only != "tiles":
            jobs = [
                (shape, select_tiles(architecture, *case, True))
                for case in cases
                for shape in get_size_shapes(*case)
            ]
            list(pool.map(compile_tiles, *zip(*jobs, strict=True)))
            for case in cases:
                size = find_min_faster_size(*case, options.rounds, rows)
                section[get_case_name(*case)]["min_faster_size"] = size
                save_results()
    print(format_config({f"sm_{architecture}": section}))


if __name__ == "__main__":
    main()
