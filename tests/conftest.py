import collections
import gc
import os
import zlib

# Test processes share the cores, and spinning OpenMP threads would starve the other processes.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

# Triton reads this when the kernels are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from hypothesis import HealthCheck, settings

from .support import sanitizers

# isort: split
from regkernels._dispatch.replay import clear_plans
from regkernels.backends import loading

from .support import backends, fast_interpreter, triton_variants

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _clear_plans():
    """A call that an earlier test recorded would bypass whatever this test replaces."""
    clear_plans()


@pytest.fixture(params=backends.ALL)
def backend(request):
    with request.param.activate() as active_backend:
        yield active_backend


@pytest.fixture(
    params=["cpu", *([pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available())]
)
def device(request):
    """Each available device, with its default backend."""
    return request.param


@pytest.fixture
def set_threads():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


_MAIN_OP_TEST_FILES = {
    f"test_{name}"
    for name in ("dropout", "dropblock", "dropconnect", "cutout", "mixup", "fused_sampling")
}
_NATIVE_KERNELS = pytest.StashKey()


def _has_kernel(item):
    """Returns whether `gpu_kernels` (a Case field or a marker) includes the item's backend."""
    params = getattr(getattr(item, "callspec", None), "params", {})
    marker = item.get_closest_marker("gpu_kernels")
    kernels = (
        marker.args if marker else getattr(params.get("case"), "gpu_kernels", ("cuda", "triton"))
    )
    name = (
        params["backend"].name.removeprefix("host_")
        if "backend" in params
        else params.get("gpu_backend")
    )
    if name in ("cuda", "triton"):
        return name in kernels
    return bool(kernels) or params.get("device") != "cuda"


# Each takes over five seconds in the interpreter, where other tests cover the same kernels.
_SLOW_IN_INTERPRETER = {
    "test_image_and_mask_match_the_reference",
    "test_lam_of_a_2x2_box_in_a_4x4_image",
    "test_leading_keys_hidden_by_a_bias",
}


# Each compiles or exports a graph for every op, to test code that the ops share.
_DISPATCH_TESTS = {
    "test_compiled_autograd_after_eager_forward",
    "test_exported_graph_has_no_custom_ops",
    "test_func_grad_inside_compile",
    "test_inference_graph_matches_eager",
    "test_memory_budgets_keep_the_forward_mask",
    "test_two_calls_in_one_graph_get_two_masks",
}


def _subsample_interpreter_tests(items):
    """Marks interpreter tests as slow, except for a subset that covers every parameter value.

    Triton's interpreter is about a hundred times slower than a native kernel.
    """
    seen = collections.defaultdict(set)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        spec = getattr(item, "callspec", None)
        if spec and getattr(spec.params.get("backend"), "interpreted", False):
            values = {(name, id(value)) for name, value in spec.params.items()}
            covered_values = seen[item.parent.nodeid, item.originalname]
            if values <= covered_values or item.originalname in _SLOW_IN_INTERPRETER:
                item.add_marker(pytest.mark.slow)
            covered_values |= values


@pytest.hookimpl(wrapper=True)  # runs before and after deselection by marker
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_has_kernel, items)
    _subsample_interpreter_tests(items)
    for item in items:
        case = getattr(getattr(item, "callspec", None), "params", {}).get("case")
        # The ops share their dispatch code, so each op runs a sample of these tests, and dropout
        # runs all of them.
        is_dropout = case is None or getattr(case, "name", "") == "dropout"
        sample_hash = 0 if is_dropout else zlib.crc32(item.nodeid.encode())
        if item.path.parent.name == "pytorch" and sample_hash % 6 == 0:
            item.add_marker(pytest.mark.oldest_torch)
        if getattr(item, "originalname", "") in _DISPATCH_TESTS and sample_hash % 3 != 0:
            item.add_marker(pytest.mark.slow)
        if item.path.stem in _MAIN_OP_TEST_FILES or "cuda" in getattr(case, "gpu_kernels", ()):
            item.add_marker(pytest.mark.main_op)
    yield
    items[:] = items[: config.getoption("--first")]
    # The imported libraries and the items are millions of objects, which each full collection
    # would traverse.
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--triton-variants", metavar="DIRECTORY", help="see support/triton_variants.py"
    )
    parser.addoption("--first", type=int, metavar="N", help="run only the first N tests")
    parser.addoption(
        "--every-native-kernel",
        action="store_true",
        help="fail unless every native kernel is called",
    )


def pytest_configure(config):
    if loading.is_triton_interpreted() and loading.load_triton():
        fast_interpreter.speed_up_interpreter()
    if (directory := config.getoption("--triton-variants")) and loading.load_triton():
        triton_variants.record_variants(directory)
        backends.TRITON_DRY_RUN_BACKENDS.add(loading.get_supported_instruction_sets()[-1])
    if config.getoption("--every-native-kernel"):
        modules = list(map(loading.load_cpu, loading.get_supported_instruction_sets()))
        modules += [backends.load_test_module("_cuda_host")] if loading.load_cuda() else []
        config.stash[_NATIVE_KERNELS] = set().union(*map(sanitizers.record_calls, modules))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    sanitizers.called_kernels.update(getattr(node, "workeroutput", {}).get("called", ()))


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["called"] = sorted(sanitizers.called_kernels)
        return
    if uncalled := session.config.stash.get(_NATIVE_KERNELS, set()) - sanitizers.called_kernels:
        print(f"\nNo test with the `native` marker called {', '.join(sorted(uncalled))}")
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
