"""Times every op against its baselines, and writes the results as JSON."""

import argparse
import dataclasses
import random
import re
from collections.abc import Iterator

import torch
from tqdm import tqdm

from . import cli, timing
from .measure import (
    InputConfig,
    Row,
    compute_memory_bound_ratio,
    find_fastest_baseline,
    measure_workload,
    write_results,
)
from .workloads import WORKLOADS, Workload


def generate_configs(workload: Workload, options: argparse.Namespace) -> Iterator[InputConfig]:
    """Yields the typical input, and then inputs that differ from it in one property."""
    eager = InputConfig(workload.shape, dtype=workload.dtypes[0], device=options.device)
    compiled = options.compile and workload.supports_compile
    dtypes = workload.dtypes
    configs = [dataclasses.replace(eager, dtype=dtype, compiled=compiled) for dtype in dtypes]
    if options.device == "cuda" and options.quick and workload.large_batch_factor > 1:
        # Host time dominates at the typical size, and kernel time at this one.
        shape = workload.scale_batch(min(8, workload.large_batch_factor))
        configs += [
            dataclasses.replace(eager, size="large", shape=shape, dtype=dtype) for dtype in dtypes
        ]
    if workload.has_other_inputs and not options.quick:
        configs += [
            dataclasses.replace(eager, dtype=dtype, layout=layout)
            for dtype in dtypes
            for layout in workload.layouts
        ]
        rng = random.Random(f"{options.seed} {workload.name}")
        large_shape = workload.scale_batch(workload.large_batch_factor)
        sizes = [("small", workload.small_shape), ("large", large_shape)]
        sizes += [("random", shape) for shape in workload.sample_shapes(rng)]
        configs += [dataclasses.replace(eager, size=size, shape=shape) for size, shape in sizes]
    for config in configs:
        if options.size in (None, config.size):
            for backward in [False, True][: 1 + workload.backward]:
                # Compilation is slow, so only the last of the two passes is compiled.
                compiled = config.compiled and backward == workload.backward
                yield dataclasses.replace(config, backward=backward, compiled=compiled)


def format_row(row: Row) -> str:
    baseline, speedup = find_fastest_baseline(row)
    passes = "fwd+bwd" if row["backward"] else "fwd"
    breakdown = ""
    if "host_us" in row:
        breakdown = f" (device {row['device_us']['rk']}, host {row['host_us']['rk']})"
    return (
        f"{row['op']:24}{'x'.join(map(str, row['shape'])):18}{row['dtype']:9}{row['layout']:14}"
        f"{passes:8}{row['us']['rk']:10.1f} us{breakdown}"
        f" {compute_memory_bound_ratio(row):6.2f}x memory-bound time"
        f"{speedup:8.2f}x as fast as {baseline}"
    )


def main() -> None:
    parser = cli.create_parser("bench", __doc__, rounds=5)
    cli.add_filter_option(parser)
    add = parser.add_argument
    add("--quick", action="store_true", help="only the typical input (on a GPU also 8x), eager")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: yes unless --quick")
    add("--size", choices=["small", "typical", "large", "random"], help="only these inputs")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--seed", type=int, default=0, help="seed of the random shapes")
    options = parser.parse_args()
    options.compile = not options.quick if options.compile is None else options.compile
    workloads = [workload for workload in WORKLOADS if re.search(options.filter, workload.name)]
    if not workloads:
        names = ", ".join(workload.name for workload in WORKLOADS)
        parser.error(f"--filter {options.filter!r} matches none of: {names}")

    torch.set_num_threads(options.threads)
    rows = []
    jobs = [(one, config) for one in workloads for config in generate_configs(one, options)]
    for workload, config in tqdm(jobs, unit="row", disable=None):
        timing.keep_freed_memory()
        rows.append(measure_workload(workload, config, options.rounds))
        tqdm.write(format_row(rows[-1]))
        # Write after every row, so that an interrupted run keeps its results.
        write_results(options.json, options.device, rows, seed=options.seed)
    print(f"Wrote {options.json}")


if __name__ == "__main__":
    main()
