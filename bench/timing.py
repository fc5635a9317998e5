"""Timers and memory counters. Implementations are timed in interleaved, shuffled rounds."""

import ctypes
import dataclasses
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

Call = Callable[[], object]
# Maps an implementation's name to a context that is entered, untimed, around its calls.
Contexts = Mapping[str, Callable[[], AbstractContextManager[object]]]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# regkernels records a call once it has recurred, which would distort the time of a short call.
_WARMUP_CALL_COUNT, _MAX_WARMUP_CALL_SECONDS = 10, 0.005


def keep_freed_memory() -> None:
    """Makes glibc retain freed memory, so that timings exclude page faults.

    Each call also releases the memory that was retained until then.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.malloc_trim(0)


@dataclasses.dataclass
class Timing:
    """Seconds per call in a loop: wall-clock time, device time, and the host time to enqueue it.

    The three are equal unless they come from `time_on_gpu`.
    """

    wall: float
    device: float
    host: float


def time_on_cpu(call: Call, repeat_count: int) -> Timing:
    start = time.perf_counter()
    for _ in range(repeat_count):
        call()
    seconds = (time.perf_counter() - start) / repeat_count
    return Timing(seconds, seconds, seconds)


def time_synchronized(call: Call, repeat_count: int) -> Timing:
    """Measures wall-clock time between two synchronizations of the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeat_count):
        call()
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / repeat_count
    return Timing(seconds, seconds, seconds)


def time_on_gpu(call: Call, repeat_count: int) -> Timing:
    wall = time_synchronized(call, repeat_count).wall
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # Stall the stream while the host enqueues, so that the events exclude gaps between kernels.
    torch.cuda._sleep(1_000_000 * repeat_count)
    start.record()
    host = time_on_cpu(call, repeat_count).host
    end.record()
    torch.cuda.synchronize()
    return Timing(wall, start.elapsed_time(end) / 1000 / repeat_count, host)


def measure_peak_gpu_bytes(call: Call) -> int:
    """Returns the peak allocation during `call`, above what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    resident_bytes = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - resident_bytes


def measure_saved_bytes(call: Call, excluded_pointers: Container[int] = ()) -> int:
    """Returns the size of the distinct storages that autograd saves during `call`."""
    storage_sizes = {}

    def record_storage(tensor: torch.Tensor) -> torch.Tensor:
        storage_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        call()
    return sum(size for pointer, size in storage_sizes.items() if pointer not in excluded_pointers)


def time_rounds(
    calls: Mapping[str, Call],
    timer: Callable[[Call, int], Timing],
    repeat_counts: Mapping[str, int],
    rounds: int,
    contexts: Contexts,
) -> dict[str, list[Timing]]:
    """Returns each call's timing in each round."""
    timings: dict[str, list[Timing]] = {name: [] for name in calls}
    rng = random.Random(0)  # A fixed order would bias each call by its predecessor.
    for _ in range(rounds):
        for name, call in rng.sample(list(calls.items()), len(calls)):
            with contexts.get(name, nullcontext)():
                if repeat_counts[name] > 1:
                    call()  # Warm the caches, which contain the previous call's data.
                timings[name].append(timer(call, repeat_counts[name]))
    return timings


def time_interleaved(
    calls: Mapping[str, Call],
    on_gpu: bool = False,
    rounds: int = 5,
    round_seconds: float = 0.01,
    contexts: Contexts | None = None,
) -> dict[str, Timing]:
    """Returns each call's median timing. In a round, a call repeats for about `round_seconds`."""
    contexts = contexts or {}
    timer, max_repeat_count = (time_on_gpu, 20) if on_gpu else (time_on_cpu, 10_000)
    repeat_counts = {}
    for name, call in calls.items():
        with contexts.get(name, nullcontext)():
            call()
            seconds = timer(call, 1).wall
            if seconds < _MAX_WARMUP_CALL_SECONDS:
                timer(call, _WARMUP_CALL_COUNT)
                seconds = timer(call, 1).wall
        repeat_counts[name] = min(math.ceil(round_seconds / seconds), max_repeat_count)
    return {
        name: Timing(
            statistics.median(sample.wall for sample in samples),
            statistics.median(sample.device for sample in samples),
            statistics.median(sample.host for sample in samples),
        )
        for name, samples in time_rounds(calls, timer, repeat_counts, rounds, contexts).items()
    }
