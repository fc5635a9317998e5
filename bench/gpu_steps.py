"""Times training steps of full-size models on a GPU: bfloat16 autocast and fused AdamW.

Each model runs in its own process, so a CUDA error, a crash or a timeout affects only that model,
and the profiler, which slows all later launches of a process, runs only after its timing.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from . import cli, timing
from .gpu_models import MODELS, VARIANTS, BuildOptions, build_step
from .measure import Row, write_results
from .training import enable_regkernels

_STEPS_PER_ROUND, _WARMUP_STEP_COUNT = 3, 2
_CONTEXTS: timing.Contexts = {"rk": enable_regkernels, "rk_skip": enable_regkernels}


class ModelBenchmark:
    """The variants of one model. A variant that raises is recorded in `errors` and dropped."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options, self.on_gpu = name, options, options.device == "cuda"
        self.variants = [one for one in MODELS[name].variants if one in options.variants]
        self.steps: dict[str, Callable[[], Tensor]] = {}
        self.errors: dict[str, str] = {}

    def _map_variants(self, function: Callable[[str], Any]) -> dict[str, Any]:
        results = {}
        for variant in self.variants:
            if variant in self.errors:
                continue
            try:
                with _CONTEXTS.get(variant, contextlib.nullcontext)():
                    results[variant] = function(variant)
            except Exception:
                self.errors[variant] = traceback.format_exc()
                self.steps.pop(variant, None)
        return results

    def _build_step(self, variant: str) -> Callable[[], Tensor]:
        options = BuildOptions(variant, self.options.compile, self.options.dry_run)
        return build_step(self.name, options, self.options.device)

    def build_steps(self) -> None:
        self.steps = self._map_variants(self._build_step)
        self._release_memory()

    def warm_up(self) -> None:
        self._map_variants(
            lambda variant: [self.steps[variant]().item() for _ in range(_WARMUP_STEP_COUNT)]
        )
        self._release_memory()

    def _release_memory(self) -> None:
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()

    def _profile_step(self, variant: str) -> Row:
        """Lists GPU kernels and copies. On a CPU it lists PyTorch operators instead."""
        activity = ProfilerActivity.CUDA if self.on_gpu else ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profile:
            loss = self.steps[variant]()
            if self.on_gpu:
                torch.cuda.synchronize()
        field = "device_time_total" if self.on_gpu else "self_cpu_time_total"
        events = [(getattr(one, field), one.count, one.key) for one in profile.key_averages()]
        kernels = sorted((event for event in events if event[0]), reverse=True)
        return {
            "loss": round(loss.item(), 3),
            "kernel_ms": round(sum(us for us, _, _ in kernels) / 1000, 2),
            "launch_count": sum(count for _, count, _ in kernels),
            "top_kernels": [
                {"us": round(us), "count": count, "name": name[:110]}
                for us, count, name in kernels[: self.options.top_kernels]
            ],
        }

    def measure_steps(self) -> Row:
        timer = timing.time_synchronized if self.on_gpu else timing.time_on_cpu
        repeat_counts = dict.fromkeys(self.steps, 1 if self.options.dry_run else _STEPS_PER_ROUND)
        rounds = timing.time_rounds(
            self.steps, timer, repeat_counts, self.options.rounds, _CONTEXTS
        )
        results: dict[str, Row] = {}
        for variant, samples in rounds.items():
            times = [round(sample.wall * 1000, 2) for sample in samples]
            results[variant] = {"ms": statistics.median(times), "min_ms": min(times)}
        if self.on_gpu:
            peaks = self._map_variants(lambda one: timing.measure_peak_gpu_bytes(self.steps[one]))
            for variant, peak_bytes in peaks.items():
                results[variant]["peak_mib"] = round(peak_bytes / 2**20)
        for variant, profile in self._map_variants(self._profile_step).items():
            results[variant] |= profile
        return {"variants": results, "errors": self.errors}


def _serve_requests(connection: Connection, name: str, options: argparse.Namespace) -> None:
    """Runs in a worker process: calls each `ModelBenchmark` method that the parent names."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silences the profiler's start and stop logs.
    benchmark = ModelBenchmark(name, options)
    while True:
        connection.send(getattr(benchmark, connection.recv())())


class _Worker:
    """A model's process. After a crash or a timeout, `error` is set and requests do nothing."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.timeout, self.error = name, options.timeout, ""
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=_serve_requests, args=(child_connection, name, options)
        )
        self.process.start()
        child_connection.close()

    def send_request(self, method: str) -> None:
        with contextlib.suppress(OSError):  # `receive_result` reports a process that has exited.
            self.connection.send(method)

    def receive_result(self) -> Any:
        if not self.error:
            try:
                if self.connection.poll(self.timeout):
                    return self.connection.recv()
                self.error = f"no result within --timeout={self.timeout} seconds"
            except (EOFError, OSError):
                self.process.join(10)
                self.error = f"the process exited with code {self.process.exitcode}; see stderr"
            self.kill_process()
        return None

    def kill_process(self) -> None:
        self.process.kill()
        self.process.join()


def _run_in_parallel(workers: Sequence[_Worker], method: str) -> list[Any]:
    for worker in workers:
        worker.send_request(method)
    return [worker.receive_result() for worker in workers]


def measure_models(names: Sequence[str], options: argparse.Namespace) -> Iterator[Row]:
    """Prepares the models in parallel, and then times each while the others are idle."""
    with contextlib.ExitStack() as stack:
        workers = []
        for name in names:
            workers.append(_Worker(name, options))
            stack.callback(workers[-1].kill_process)
        _run_in_parallel(workers, "build_steps")
        # Compilation is worth overlapping. The eager models' activations would not fit together.
        for group in [workers] if options.compile else [[worker] for worker in workers]:
            _run_in_parallel(group, "warm_up")
        for worker in workers:
            (result,) = _run_in_parallel([worker], "measure_steps")
            worker.kill_process()
            result = result or {"variants": {}, "errors": {"process": worker.error}}
            yield {"model": worker.name, "compiled": options.compile, **result}


def check_targets(row: Row) -> dict[str, bool]:
    """Checks the model's last variant, if it and the variant that it is compared with ran."""
    spec, results = MODELS[row["model"]], row["variants"]
    variant, reference = spec.variants[-1], "baseline" if row["compiled"] else "none"
    limits = {"ms": 1.0} if row["compiled"] else {"ms": spec.max_time_ratio, "peak_mib": 1.0}
    checks = {}
    for metric, limit in limits.items():
        if limit and all(metric in results.get(name, {}) for name in (variant, reference)):
            ratio = results[variant][metric] / results[reference][metric]
            description = f"{metric}: {variant} / {reference} = {ratio:.3f}, target {limit}"
            checks[description] = ratio <= limit
    return checks


def print_row(row: Row) -> None:
    print(row["model"] + ", compiled" * row["compiled"], flush=True)
    for variant, result in row["variants"].items():
        metrics = (f"{name} {value:<9}" for name, value in result.items() if name != "top_kernels")
        print(f"  {variant:10}{' '.join(metrics)}", flush=True)
        for kernel in result.get("top_kernels", ()):
            print("    {us:8} us{count:5}x {name}".format(**kernel), flush=True)
    for variant, error in row["errors"].items():
        print(f"  {variant:10}FAILED: {error[-2000:]}", flush=True)


def parse_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.create_parser("gpu_steps", __doc__, rounds=5)
    add = parser.add_argument
    add("--only", choices=MODELS, nargs="+", default=list(MODELS), help="models, in this order")
    variants_help = "; ".join(f"{name}: {meaning}" for name, meaning in VARIANTS.items())
    add("--variants", choices=VARIANTS, nargs="+", default=list(VARIANTS), help=variants_help)
    add("--compile", action="store_true", help="use torch.compile; transformers get fewer layers")
    add("--top-kernels", type=int, default=0, metavar="N", help="list the N longest kernels")
    add("--jobs", type=int, default=5, help="models that are in GPU memory at once")
    add("--timeout", type=float, default=300, help="seconds to build, warm up or time one model")
    add("--dry-run", action="store_true", help="use tiny sizes, to test the benchmark")
    options = parser.parse_args(arguments)
    if options.device == "cpu" and not options.dry_run:
        parser.error("--device cpu requires --dry-run; `python -m bench.steps` has CPU sizes")
    if min(options.jobs, options.rounds) < 1:
        parser.error(
            f"--jobs and --rounds must be at least 1, got {options.jobs}, {options.rounds}"
        )
    return options


def main() -> int:
    options, rows = parse_options(), []
    for start in range(0, len(options.only), options.jobs):
        for row in measure_models(options.only[start : start + options.jobs], options):
            rows.append(row)
            write_results(options.json, options.device, rows, dry_run=options.dry_run)
            print_row(row)
            if not options.dry_run:
                cli.print_target_results(check_targets(row))
    print(f"Wrote {options.json}")
    return int(any(row["errors"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
