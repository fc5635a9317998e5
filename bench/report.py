"""Regenerates the manual's tables and chart from bench/results: `make docs`.

`build_NAME_table` fills the lines between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import functools
import json
import math
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .fusion import BLOCKS, compute_saved_bits, compute_traffic_ratio
from .measure import Row, compute_memory_bound_ratio, find_fastest_baseline
from .workloads import BY_NAME

ROOT = Path(__file__).parents[1]
Table = list[list[str]]


@functools.cache
def load_results(name: str) -> Any:
    return json.loads((ROOT / "bench" / "results" / f"{name}.json").read_text())


def _select_rows(name: str, **fields: object) -> list[Row]:
    return [row for row in load_results(name)["rows"] if fields.items() <= row.items()]


def _find_typical_row(op: str, run: str = "cpu", **fields: object) -> Row:
    """Returns the first match, with backward if the op has one, or {} if there is none."""
    fields = {"backward": BY_NAME[op].backward, **fields}
    return next(iter(_select_rows(run, op=op, size="typical", layout="contiguous", **fields)), {})


def _get_measured_ops() -> list[str]:
    return [op for op in BY_NAME if _find_typical_row(op)]


def _compute_speedup(row: Row) -> float:
    return find_fastest_baseline(row)[1] if row else math.nan


def _format_ratio(ratio: float) -> str:
    return "" if math.isnan(ratio) else f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 3 else 2}f}x"


def _format_shape(row: Row) -> str:
    return "x".join(map(str, row["shape"]))


def _format_bytes(byte_count: int) -> str:
    power = min(int(math.log(max(byte_count, 1), 1024)), 2)
    return f"{byte_count / 1024**power:.{int(power > 0)}f} {['B', 'KiB', 'MiB'][power]}"


def _format_speedup_range(rows: Iterable[Row]) -> str:
    ratios = [ratio for ratio in map(_compute_speedup, rows) if not math.isnan(ratio)]
    bounds = map(_format_ratio, (min(ratios), max(ratios))) if ratios else ()
    return "\N{EN DASH}".join(dict.fromkeys(bounds))


def build_ops_table() -> Table:
    header = ["Op", "Input", "Speedup", "bf16", "Compiled", "1 thread"]
    table = [[*header, "Range", "Small input"]]
    for op in _get_measured_ops():
        row, rows = _find_typical_row(op), _select_rows("cpu", op=op)
        baseline_us = row["us"][find_fastest_baseline(row)[0]]
        speedups = [
            _compute_speedup(row),
            _compute_speedup(_find_typical_row(op, dtype="bfloat16")),
            baseline_us / row["us"].get("rk compiled", math.nan),
            _compute_speedup(_find_typical_row(op, "cpu_one_thread")),
        ]
        ranges = [
            _format_speedup_range(one for one in rows if (one["size"] == "small") == is_small)
            for is_small in (False, True)
        ]
        table.append([op, _format_shape(row), *map(_format_ratio, speedups), *ranges])
    return table


def build_saved_memory_table() -> Table:
    table = [["Op", "regkernels", "Baseline"]]
    for op in "dropout", "dropblock", "dropconnect", "dropout_add_layer_norm", "attention":
        sizes = dict(_find_typical_row(op)["saved_bytes"])
        table.append([op, _format_bytes(sizes.pop("rk")), _format_bytes(min(sizes.values()))])
    return table


def build_slower_cases_table() -> Table:
    """Lists each op that is slower than a baseline somewhere, with its lowest speedups."""

    def format_worst(rows: list[Row], *names: str) -> str:
        speedups = [
            _compute_speedup(row) * row["us"]["rk"] / row["us"][name]
            for row in rows
            for name in names
            if name in row["us"]
        ]
        worst = min((speedup for speedup in speedups if speedup < 0.995), default=math.nan)
        return _format_ratio(worst)

    table = [["Op", "Small input", "Other inputs", "Compiled"]]
    for op in BY_NAME:
        rows, small_rows = _select_rows("cpu", op=op), _select_rows("cpu", op=op, size="small")
        other_rows = [row for row in rows if row["size"] != "small"]
        cells = [format_worst(part, "rk", "rk module") for part in (small_rows, other_rows)]
        if any(cells := [*cells, format_worst(rows, "rk compiled")]):
            table.append([op, *cells])
    return table


def build_above_memory_bound_table() -> Table:
    table = [["Op", "Worst input", "Time / memory-bound"]]
    for op in (op for op, workload in BY_NAME.items() if workload.is_memory_bound):
        rows = _select_rows("cpu", op=op, size="typical") + _select_rows("cpu", op=op, size="large")
        dense_rows = [row for row in rows if row["layout"] != "strided"]
        row = max(dense_rows, key=compute_memory_bound_ratio)
        if (ratio := compute_memory_bound_ratio(row)) > 2:
            passes = "with backward" if row["backward"] else "forward"
            description = f"{_format_shape(row)}, {row['dtype']}, {row['layout']}, {passes}"
            table.append([op, description, _format_ratio(ratio)])
    return table


def build_host_time_table() -> Table:
    def format_ratios(rows: list[Row]) -> str:
        pairs = (pair for row in rows for pair in zip(*row["us"].values(), strict=True))
        return " / ".join(f"{rk / baseline:.2f}" for rk, baseline in pairs)

    table = [["Call", "PyTorch, µs", "CPU backend", "Triton backend"]]
    for row in _select_rows("cpu_host_time"):
        baseline = "{:.0f} / {:.0f}".format(*row["us"]["baseline"])
        triton_rows = _select_rows("stub_driver_host_time", op=row["op"])
        table.append([row["op"], baseline, format_ratios([row]), format_ratios(triton_rows)])
    return table


def build_step_traffic_table() -> Table:
    table = [["Model", "Launches", "Bytes moved", "Peak memory"]]
    for row in _select_rows("step_traffic"):
        none, rk = row["variants"].values()
        ratios = [f"{rk[name] / none[name]:.2f}x" for name in ("moved_mib", "peak_mib")]
        table.append([row["model"], f"{rk['launch_count']} ({none['launch_count']})", *ratios])
    return table


def build_missed_edge_cases_table() -> Table:
    table = [["Case", "Time ratio", "Target"]]
    for row in _select_rows("cpu_edge_cases"):
        if (ratio := row["us"]["rk"] / row["us"]["baseline"]) > row["target"]:
            table.append([row["case"], _format_ratio(ratio), f"{row['target']}x"])
    return table


def _format_step(row: Row) -> list[str]:
    """Formats the first variant's time, the others' ratios to it, and each one's saved memory."""
    first_us, *other_us = row["us"].values()
    times = [f"{first_us / 1000:.0f} ms", *(f"{us / first_us:.2f}x" for us in other_us)]
    sizes = (f"{size / 2**20:.0f} MiB" for size in row["saved_bytes"].values())
    return [row["description"], *map(", ".join, zip(times, sizes, strict=True))]


def build_steps_table() -> Table:
    lora_rows = _select_rows("cpu_lora")
    rows = _select_rows("cpu_steps")
    rows += [{**row, "description": f"LoRA, {row['description']}"} for row in lora_rows]
    return [["Model", "No regularizer", "Baseline", "regkernels"], *map(_format_step, rows)]


def build_compiled_steps_table() -> Table:
    rows = _select_rows("cpu_compiled_steps")
    return [["Compiled model", "Baseline", "regkernels"], *map(_format_step, rows)]


def build_fusion_table() -> Table:
    table = [["Block", "GPU bytes", "GPU kernels", "Bits saved", "CPU bytes", "CPU time"]]
    for block in BLOCKS:
        cpu, gpu, _, timed = _select_rows("cpu_fusion", block=block)
        time_ratios = (timed["us"][name] / timed["us"]["none"] for name in ("rk", "baseline"))
        table.append(
            [
                gpu["description"],
                f"{compute_traffic_ratio(gpu):.2f}x",
                "{rk} ({baseline})".format(**gpu["kernel_count"]),
                "{:.0f} ({:.0f})".format(*(compute_saved_bits(gpu, n) for n in ("rk", "baseline"))),
                f"{compute_traffic_ratio(cpu):.2f}x",
                "{:.2f}x ({:.2f}x)".format(*time_ratios),
            ]
        )
    return table


def _format_values(values: dict[str, float], names: Iterable[str], spec: str) -> list[str]:
    return [format(values[name], spec) if name in values else "" for name in names]


def build_pipelines_table() -> Table:
    names = ["albumentations", "torchvision", "regkernels"]
    table = [["Pipeline", *names, "Speedup", "Two threads", "Small", "Large"]]
    inputs = "typical", "two threads", "small", "large"
    for rows in zip(*(_select_rows("cpu_pipelines", input=name) for name in inputs), strict=True):
        speedups = [f"{row['speedup']}x" for row in rows]
        table.append([rows[0]["op"], *_format_values(rows[0]["ms"], names, ".1f"), *speedups])
    return table


def build_recipes_table() -> Table:
    names = ["albumentations", "torchvision", "timm", "regkernels"]
    table = [["Recipe", *names, "Speedup"]]
    for row in _select_rows("cpu_recipes"):
        table.append([row["op"], *_format_values(row["ms"], names, ".0f"), f"{row['speedup']}x"])
    return table


def build_loader_table() -> Table:
    names = ["albumentations", "torchvision", "regkernels", "regkernels uint8", "transfer only"]
    table = [["Pipeline", *names]]
    for row in _select_rows("cpu_pipelines", input="loader"):
        table.append([row["op"], *_format_values(row["images_per_second"], names, ",.0f")])
    return table


def build_study_table() -> Table:
    table = [["Method", "Test accuracy, %", "Training accuracy, %"]]
    for method in dict.fromkeys(row["method"] for row in _select_rows("cpu_study")):
        cells = [method]
        for split in "test", "train":
            values = [100 * row[split] for row in _select_rows("cpu_study", method=method)]
            cells.append(f"{statistics.mean(values):.1f}±{statistics.stdev(values):.1f}")
        table.append(cells)
    return table


def build_environment_table() -> Table:
    environment = load_results("cpu")["environment"]
    return [list(environment), list(environment.values())]


def fill_tables(text: str) -> str:
    def format_table(match: re.Match[str]) -> str:
        header, *rows = globals()[f"build_{match[1]}_table"]()
        lines = [f"| {' | '.join(row)} |\n" for row in (header, *rows)]
        lines.insert(1, "|---" * len(header) + "|\n")
        return f"<!-- table: {match[1]} -->\n{''.join(lines)}<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", format_table, text, flags=re.S)


def plot_chart(path: Path) -> None:
    from matplotlib import pyplot

    rows = sorted(map(_find_typical_row, _get_measured_ops()), key=_compute_speedup)
    names, rk_ratios = [row["op"] for row in rows], list(map(compute_memory_bound_ratio, rows))
    baseline_ratios = [compute_memory_bound_ratio(row) * _compute_speedup(row) for row in rows]
    figure, axes = pyplot.subplots(figsize=(8, 8), layout="constrained")
    axes.hlines(names, rk_ratios, baseline_ratios, color="0.85", zorder=0)
    axes.scatter(baseline_ratios, names, color="0.45", marker="s", label="fastest baseline")
    axes.scatter(rk_ratios, names, color="tab:blue", label="regkernels")
    axes.axvline(1, color="0.6", linewidth=0.8)
    axes.set(xscale="log", xlabel="CPU time over the memory-bound baseline; lower is better")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(y=0.02)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=96)


def main() -> None:
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        page.write_text(fill_tables(page.read_text()))
    plot_chart(ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    main()
