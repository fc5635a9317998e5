"""Instruction budgets for sm_90 SASS.

At full memory bandwidth, an H100 has time for an estimated 39 instructions per 4 bytes moved, which
is one bfloat16 element read and written. No budget depends on the code under test.
"""

import re

import pytest

from regkernels.backends import loading

from ..support import sass
from ..support.cases import parametrize_cases

pytestmark = pytest.mark.xdist_group("sm_90")

INSTRUCTIONS_PER_4_BYTES = 39
BF16_DROPOUT_BUDGET = 24

# (name, elements per thread, trip count at each loop depth, instruction budget per element)
CUDA_PASSES = [
    ("dense_scale_kernel<BFloat16, RandomMaskSource, Dense>", 32, (), BF16_DROPOUT_BUDGET),
    ("dense_scale_kernel<Half, RandomMaskSource, Dense>", 32, (), BF16_DROPOUT_BUDGET),
    ("dense_scale_kernel<float, RandomMaskSource, Dense>", 16, (), INSTRUCTIONS_PER_4_BYTES),
    ("dense_scale_kernel<BFloat16, StoredSource, Dense>", 32, (), INSTRUCTIONS_PER_4_BYTES),
    ("dense_scale_kernel<float, StoredSource, Dense>", 16, (), INSTRUCTIONS_PER_4_BYTES),
    # Channel dropout. RowBroadcast's count includes a second Philox call that few packs make.
    *(
        (
            f"dense_scale_kernel<{dtype}, RandomMaskSource, {layout}>",
            count,
            (),
            INSTRUCTIONS_PER_4_BYTES,
        )
        for dtype, count in (("BFloat16", 32), ("float", 16))
        for layout in ("RowBroadcast", "RepeatedRows")
    ),
    # A broadcast mask whose rows are whole packs, with one dimension between inner and outer.
    (
        "dense_scale_kernel<BFloat16, RandomMaskSource, OffsetCalculator>",
        32,
        (1, 1),
        INSTRUCTIONS_PER_4_BYTES,
    ),
    (
        "dense_scale_kernel<float, RandomMaskSource, OffsetCalculator>",
        16,
        (1, 1),
        INSTRUCTIONS_PER_4_BYTES,
    ),
    # One hole, two dimensions, and rows that are whole packs.
    ("copy_and_fill_kernel<BFloat16, Dense>", 32, (1, 2, 1), INSTRUCTIONS_PER_4_BYTES),
    ("copy_and_fill_kernel<float, Dense>", 32, (1, 2, 1), INSTRUCTIONS_PER_4_BYTES),
    ("blend_kernel<BFloat16, Dense>", 16, (), INSTRUCTIONS_PER_4_BYTES),
    ("blend_kernel<float, Dense>", 16, (), INSTRUCTIONS_PER_4_BYTES),
    # One loop iteration, including the cycle search and the final step.
    ("blend_cycles_kernel<BFloat16, Dense>", 64, (1,), INSTRUCTIONS_PER_4_BYTES),
    ("blend_cycles_kernel<float, Dense>", 32, (1,), INSTRUCTIONS_PER_4_BYTES),
]

# The number of input-sized tensors that an op must read or write in (forward, backward). Ops that
# are not listed get the budget of two bfloat16 tensors in every dtype.
TENSORS_MOVED = {
    "dropout_add": (3, 2),
    "activation_dropout": (2, 3),
    "layer_norm": (4, 4),
    "rms_norm": (4, 4),
    "cutmix": (2, 2),
    "spec_augment": (2, 2),
    "rate_dropout": (2, 2),
    "gaussian_dropout": (2, 2),
    "gaussian_noise": (2, 2),
    "gaussian_sample": (3, 3),
    "concrete_dropout": (2, 3),
    "random_erase": (2, 2),
}

# These kernels are compute-bound.
PHILOX_BOUND_KERNELS = {"dropconnect_kernel", "dropconnect_backward_kernel"}

# These ops gather their inputs, so they have no vectorized path.
GATHER_OPS = {"fractional_pool", "stochastic_pool"}

SEPARATELY_TESTED_OPS = {"cross_entropy", "dropout_linear"}


@pytest.fixture(scope="module")
def cuda_kernels():
    module = loading.load_cuda()
    if module is None or "sm_90" not in module.architectures.split():
        pytest.skip("the CUDA kernels were not built for sm_90")
    return {kernel.name: kernel for kernel in sass.read_kernels(module.__file__, "sm_90")}


def assert_no_local_memory(kernel):
    assert kernel.resources["STACK"] == kernel.resources["LOCAL"] == 0, kernel.name
    assert kernel.count(r"(LDL|STL)\b") == 0, kernel.name


def assert_memory_bound(
    kernel, elements, element_bytes, trips, budget, scalar_stores=0, rare_instructions=0
):
    vectors = elements * element_bytes / 16
    assert kernel.count(r"LDG\..*128") >= vectors
    assert kernel.count(r"STG\..*128") >= max(vectors, kernel.count("STG") - scalar_stores)
    # An integer division starts with an I2F.RP of its divisor. A thread may need one for its sample
    # and one per dimension of a box, regardless of its element count.
    assert kernel.count(r"I2F\..*RP") <= max(elements / 4, 3)
    assert (
        max(kernel.estimate_executed(trips) - rare_instructions, rare_instructions) / elements
        <= budget
    )


def test_no_cuda_kernel_spills_or_exceeds_shared_memory(cuda_kernels):
    assert len(cuda_kernels) > len(CUDA_PASSES)
    for kernel in cuda_kernels.values():
        assert_no_local_memory(kernel)
        assert kernel.resources["SHARED"] <= 48 << 10


@pytest.mark.parametrize(
    "name, elements, trips, budget", CUDA_PASSES, ids=[r[0] for r in CUDA_PASSES]
)
def test_cuda_kernel_is_memory_bound(cuda_kernels, name, elements, trips, budget):
    assert_memory_bound(cuda_kernels[name], elements, 4 if "<float" in name else 2, trips, budget)
    assert cuda_kernels[name].count(r"I2F\..*RP") == 0


def test_no_triton_kernel_spills(triton_launches):
    cubins = {kernel["cubin"] for kernels in triton_launches.values() for kernel in kernels}
    assert cubins
    for cubin in cubins:
        ((name, resources),) = sass.read_resources(cubin).items()
        assert resources["STACK"] == resources["LOCAL"] == 0, name


@pytest.mark.parametrize("dtype, element_bytes", [("bf16", 2), ("float32", 4)])
@parametrize_cases(
    lambda case: case.gpu_kernels and case.name not in GATHER_OPS | SEPARATELY_TESTED_OPS
)
def test_triton_kernels_are_memory_bound(triton_launches, case, dtype, element_bytes):
    labels = [label for label in triton_launches if re.match(f"{case.name} {dtype}", label)]
    launches = [launch for label in labels for launch in triton_launches[label]]
    passes = {launch["cubin"]: launch for launch in launches if launch["elements_per_thread"]}
    assert passes
    for launch in passes.values():
        (kernel,) = sass.read_kernels(launch["cubin"])
        if kernel.name in PHILOX_BOUND_KERNELS:
            assert kernel.count(r"LDG\..*128") >= 2
            continue
        budget = (
            BF16_DROPOUT_BUDGET
            if (case.name, dtype) == ("dropout", "bf16")
            else INSTRUCTIONS_PER_4_BYTES
        )
        if case.name in TENSORS_MOVED:
            tensor_count = TENSORS_MOVED[case.name][launch["is_backward"]]
            budget = INSTRUCTIONS_PER_4_BYTES * tensor_count * element_bytes / 4
        elements = launch["elements_per_thread"]
        scalar_stores = 2 * elements / 8 * ("add_norm" in kernel.name)
        # Only programs that intersect a box generate noise, so that branch is bounded separately.
        noise = kernel.count_skippable("MUFU.SQRT") if case.name == "random_erase" else 0
        # A norm stores two scalars per pack: its row's statistics in forward, and two partial sums
        # in backward.
        trip_count = launch["trips"]
        assert_memory_bound(
            kernel,
            elements,
            element_bytes,
            (trip_count,),
            budget * trip_count,
            scalar_stores,
            noise,
        )


def test_cross_entropy_is_memory_bound_on_wide_rows(triton_launches):
    # Rows of 50,257 classes are unaligned. A thread has 32 classes in each of 13 blocks in forward,
    # and 32 classes of one block in backward.
    forward, _, backward = triton_launches["wide loss"]
    for launch, classes, blocks in (forward, 32, 13), (backward, 32, 1):
        (kernel,) = sass.read_kernels(launch["cubin"])
        assert kernel.count(r"LDG\..*128") >= classes / 8
        assert (
            kernel.estimate_executed((1, blocks)) / (classes * blocks) <= INSTRUCTIONS_PER_4_BYTES
        )
    assert kernel.count(r"STG\..*128") >= 4


def get_shortest_loop(kernel, pattern):
    """Returns the opcodes of the shortest loop that has an opcode which matches `pattern`."""
    loops = [
        [inner.opcode for inner in kernel.body if branch.target <= inner.address <= branch.address]
        for branch in kernel.body
        if branch.opcode == "BRA" and branch.target <= branch.address
    ]
    return min((loop for loop in loops if any(re.match(pattern, op) for op in loop)), key=len)


def test_wide_row_loop_has_no_communication_between_threads(triton_launches):
    (kernel,) = sass.read_kernels(triton_launches["wide loss"][0]["cubin"])
    loop = get_shortest_loop(kernel, r"LDG\..*128")
    assert not [opcode for opcode in loop if re.match("BAR|SHFL|LDS|STS", opcode)]
    assert len(loop) / 32 <= INSTRUCTIONS_PER_4_BYTES / 2


@pytest.mark.parametrize("name", ["dropconnect_kernel", "dropconnect_backward_kernel"])
def test_cuda_dropconnect_loop_is_bound_by_philox(cuda_kernels, name):
    """A Philox call is 40 instructions, and each of its 8 elements needs about 5 more. Allow half
    as many again for addresses and loads."""
    loop = get_shortest_loop(cuda_kernels[f"{name}<BFloat16, true>"], r"LDG\..*128")
    assert len(loop) / (loop.count("FFMA") / 8) <= 1.5 * (40 + 8 * 5)


@pytest.mark.parametrize("dtype", ["BFloat16", "float"])
@pytest.mark.parametrize("update, loads", [("AddPenalty", 8), ("AddNoise", 4)])
def test_multi_tensor_kernel_is_vectorized(cuda_kernels, dtype, update, loads):
    kernel = cuda_kernels[f"update_list_kernel<{dtype}, {update}<{dtype}> >"]
    assert kernel.count(r"LDG\..*128") == loads and kernel.count(r"STG\..*128") == 4


def get_instructions_per_element(launch, elements):
    (kernel,) = sass.read_kernels(launch["cubin"])
    return kernel.estimate_executed() * launch["warps"] * 32 / elements


COMPUTE_BOUND = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="each input gathers from four windows, to avoid atomics",
)


@pytest.mark.parametrize(
    "pool, outputs_per_input, is_backward",
    [
        ("stochastic", 0.25, False),
        ("stochastic", 0.25, True),
        ("fractional", 0.49, False),
        pytest.param("fractional", 0.49, True, marks=COMPUTE_BOUND),
    ],
)
def test_pooling_is_memory_bound(triton_launches, pool, outputs_per_input, is_backward):
    """Forward is counted per output and backward per input."""
    bytes_per_input = (
        4 + (4 + 1) * outputs_per_input
    )  # float32 values, and a uint8 index per output
    bytes_moved = bytes_per_input if is_backward else bytes_per_input / outputs_per_input
    launch = triton_launches[f"typical {pool}"][is_backward]
    assert get_instructions_per_element(launch, 1024) <= INSTRUCTIONS_PER_4_BYTES * bytes_moved / 4


@pytest.mark.parametrize("stages, bytes_moved", [("erasing", 5), ("mixing", 6), ("noise", 5)])
def test_batch_augment_is_memory_bound(triton_launches, stages, bytes_moved):
    """From uint8 to float32. Only programs that intersect a hole generate noise."""
    _, launch = triton_launches[f"typical {stages}"]
    (kernel,) = sass.read_kernels(launch["cubin"])
    elements = 3 * 1024 / (32 * launch["warps"])
    noise = kernel.count_skippable("MUFU.SQRT")
    assert (
        max(kernel.estimate_executed() - noise, noise) / elements
        <= INSTRUCTIONS_PER_4_BYTES * bytes_moved / 4
    )
    assert kernel.count(r"STG\..*128") == kernel.count("STG")


def test_norm_backward_runs_in_one_wave_on_h100(triton_launches):
    _, launch = triton_launches["typical norm"]
    (kernel,) = sass.read_kernels(launch["cubin"])
    multiprocessors, registers = 132, 2**16
    resident_programs = registers // (kernel.resources["REG"] * 32 * launch["warps"])
    assert multiprocessors <= launch["programs"] <= resident_programs * multiprocessors
