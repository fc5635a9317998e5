"""Runs everything that needs a GPU: `make gpu-check`, or one part with `ARGS=main`.

Each part, including the build if one is needed, has a timeout of eight minutes. It uses the
installed packages and no network. A step that fails or times out does not stop the others. Logs and
results are written to --out as they are produced.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
INSTALL_DIRECTORY = ROOT / "build" / "gpu-site"
PYTHON = [sys.executable, "-m"]
PART_TIMEOUT_SECONDS = 470
MAIN_OPS = "dropout|dropblock|dropconnect|cutout|mixup"
# Compiling every op and its baselines would take over 200 graphs.
COMPILED_OPS = "dropout|dropblock|dropout_add|dropout_add_layer_norm|cross_entropy"
WORKER_COUNT = min(os.cpu_count(), 12)
LARGE_TESTS = "tests/ops/test_large.py"
# The models that have a step time target, in two groups that each fit the timeout.
LANGUAGE_MODELS = "bert", "gpt2", "encoder", "t5", "bart"
OTHER_MODELS = "lora_8b", "vit_b", "convnext_b", "resnet50"


class Step(NamedTuple):
    name: str
    command: list
    time_weight: int = 1  # Its relative share of the part's remaining time.


def define_parts(output_directory, dry_run):
    """Returns each part's steps. The parts are in order of importance."""
    device = "cpu" if dry_run else "cuda"

    def select_tests(marks, keywords, *options, worker_count=WORKER_COUNT):
        if dry_run:  # Run only the first few tests, on the emulated GPU backends.
            keywords = keywords.replace("gpu_cuda", "host_cuda").replace("gpu_triton", "triton-")
            options, worker_count = (*options, "--first", "12"), 0
        selection = "-m", marks if dry_run else f"gpu and {marks}", "-k", keywords
        xdist = "-n", str(worker_count), "--dist", "loadgroup"
        return [*PYTHON, "pytest", "-v", "-p", "no:cacheprovider", *xdist, *selection, *options]

    def select_fast_tests(marks, keywords):
        return select_tests(f"{marks} and not slow", keywords, "--ignore", LARGE_TESTS)

    def define_benchmark(module, name, *options, dry_run_options=()):
        """In a dry run, `dry_run_options` come last, so they override `options`."""
        overrides = ("--rounds", "1", *dry_run_options) if dry_run else ()
        path = output_directory / f"bench-{name}.json"
        return [*PYTHON, module, "--device", device, "--json", path, *options, *overrides]

    def define_op_benchmark(name, pattern, *options, time_weight=1):
        one_op = "--size", "typical", "-k", "^cutout$"
        options = "--quick", "-k", pattern, *options
        command = define_benchmark("bench", name, *options, dry_run_options=one_op)
        return [Step("benchmark", command, time_weight)]

    def define_model_benchmark(name, models, *options):
        one_model = "--dry-run", "--only", models[0], "--variants", "rk"
        options = "--top-kernels", "20", "--only", *models, *options
        command = define_benchmark("bench.gpu_steps", name, *options, dry_run_options=one_model)
        return [Step("benchmark", command)]

    def define_sanitizer(tool):
        prefix = [] if dry_run else ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        return Step(tool, [*prefix, *PYTHON, "tests.gpu_code.small_cases", device])

    block_options = "--parts", "time", "--rounds", "9"
    compiled_blocks = define_benchmark(
        "bench.fusion", "fusion", *block_options, dry_run_options=("--only", "vit")
    )
    return {
        "main": [
            Step("report", [*PYTHON, "regkernels"]),
            Step("CUDA tests", select_fast_tests("main_op", "gpu_cuda"), 2),
            *define_op_benchmark("main", f"^({MAIN_OPS})$", time_weight=3),
            Step("other tests", select_fast_tests("main_op", "not gpu_cuda and not gpu_triton"), 3),
        ],
        "main-triton": [Step("tests", select_fast_tests("main_op", "gpu_triton"))],
        "other-triton": [Step("tests", select_fast_tests("not main_op", "gpu_triton"))],
        "other": [Step("tests", select_fast_tests("not main_op", "not gpu_triton"))],
        "attention": [Step("benchmark", define_benchmark("bench.attention", "attention"))],
        "attention-study": [
            Step(
                "training",
                define_benchmark(
                    "bench.attention_study", "attention-study", dry_run_options=("--steps", "2")
                ),
            )
        ],
        "kernels": [Step("benchmark", [*PYTHON, "bench.gpu_kernels", *["--dry-run"] * dry_run])],
        "host-time": [Step("benchmark", define_benchmark("bench.host_time", "host-time"))],
        "language-steps": define_model_benchmark("language-steps", LANGUAGE_MODELS),
        "other-steps": define_model_benchmark("other-steps", OTHER_MODELS),
        "sanitize": [define_sanitizer(tool) for tool in ("memcheck", "racecheck")],
        # One process, because a test allocates up to 20 GB.
        "large": [
            Step("tests", select_tests("(slow or not slow)", "", LARGE_TESTS, worker_count=0))
        ],
        "bench": define_op_benchmark("other", f"^(?!({MAIN_OPS})$)"),
        "compiled": define_op_benchmark(
            "compiled", f"^({COMPILED_OPS})$", "--compile", "--size", "typical"
        ),
        # It rewrites regkernels/backends/attention_config.json, so it runs only on request.
        "tune-attention": [
            Step("sweep", define_benchmark("bench.tune_attention", "tiles", "--write"))
        ],
        "compiled-blocks": [Step("benchmark", compiled_blocks)],
        "compiled-steps": define_model_benchmark(
            "compiled-steps", ("encoder", "bert", "gpt2", "lora_8b", "vit_b"), "--compile"
        ),
    }


def define_build_step():
    """Returns None if the last build is newer than all of its sources."""
    stamp = INSTALL_DIRECTORY / "regkernels" / "__init__.py"
    sources = [
        ROOT / "CMakeLists.txt",
        ROOT / "regkernels" / "backends" / "contract.py",
        *(ROOT / "csrc").rglob("*"),
        *(ROOT / "triton_kernels").glob("*.py"),
    ]
    if stamp.exists() and all(path.stat().st_mtime < stamp.stat().st_mtime for path in sources):
        return None
    options = "--no-build-isolation", "--no-deps", "--no-index", "--upgrade"
    return Step("build", [*PYTHON, "pip", "install", *options, "--target", INSTALL_DIRECTORY, "."])


def create_environment(step, dry_run):
    capability = (9, 0) if dry_run else torch.cuda.get_device_capability()
    overrides = {
        "PYTHONPATH": str(INSTALL_DIRECTORY),
        "PYTHONUNBUFFERED": "1",
        "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*capability),
    }
    if shutil.which("nvcc"):
        overrides["REGKERNELS_BUILD_CUDA"] = "1"
    if step.name.endswith("check"):
        # The caching allocator would hide a small overrun inside one of its large blocks.
        overrides["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return {**os.environ, **overrides}


def run_step(step, environment, log_path, timeout):
    if shutil.which(step.command[0]) is None:
        return f"FAILED: {step.command[0]} is not on the PATH"
    with log_path.open("a") as log:
        print("$", *step.command, file=log, flush=True)
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return "FAILED" if process.wait(timeout) else "ok"
        except subprocess.TimeoutExpired:
            return f"FAILED: timed out after {timeout:.0f} seconds"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_part(name, steps, output_directory, dry_run):
    """Yields each step's name, outcome and duration in seconds."""
    deadline, log_path = time.monotonic() + PART_TIMEOUT_SECONDS, output_directory / f"{name}.log"
    log_path.write_text("")
    build = define_build_step()
    steps = [build, *steps] if build else steps
    for index, step in enumerate(steps):
        # The build may use all of the remaining time, because every other step depends on it.
        remaining_weight = sum(later.time_weight for later in steps[index:])
        fraction = 1 if step is build else step.time_weight / remaining_weight
        start = time.monotonic()
        environment = create_environment(step, dry_run)
        outcome = run_step(step, environment, log_path, (deadline - start) * fraction)
        yield step.name, outcome, round(time.monotonic() - start)
        if outcome != "ok":
            print(*log_path.read_text().splitlines()[-15:], sep="\n")
            if step is build:
                sys.exit(1)


def main():
    names = list(define_parts(ROOT, dry_run=False))
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(names)}; default: all but tune-attention"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--dry-run", "--rehearse", action="store_true", help="run on the CPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"parts must be among {', '.join(names)}; got {', '.join(unknown)}")
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("no GPU is visible to PyTorch; --dry-run tests each step on the CPU")
    output_directory = options.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    summary_path, failed = output_directory / "summary.json", False
    summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}
    hardware = "dry run on the CPU" if options.dry_run else torch.cuda.get_device_name()

    for name, steps in define_parts(output_directory, options.dry_run).items():
        if name not in (options.parts or set(names) - {"tune-attention"}):
            continue
        results = summary[name] = {"hardware": hardware, "torch": torch.__version__}
        for step, outcome, seconds in run_part(name, steps, output_directory, options.dry_run):
            results[step] = {"outcome": outcome, "seconds": seconds}
            summary_path.write_text(json.dumps(summary, indent=2))
            print(f"{name:16}{step:13}{seconds:4} s  {outcome}", flush=True)
            failed |= outcome != "ok"
    print(f"Logs and results are in {output_directory}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
