"""Checks that every Triton kernel compiles for real GPUs, in a bounded number of variants."""

import json
import re

import pytest

from ..support.backends import ROOT
from ..support.triton_compiler import compile_in_subprocess, run_without_interpreter


def assert_covers_every_kernel(launches_by_label):
    """test_attention_machine_code.py covers attention's kernels."""
    paths = (ROOT / "triton_kernels").glob("*.py")
    excluded = "launching", "attention"
    sources = "".join(path.read_text() for path in paths if not path.name.startswith(excluded))
    compiled = {launch["name"] for launches in launches_by_label.values() for launch in launches}
    assert compiled == set(re.findall(r"^def (\w+_kernel)\(", sources, re.M))


@pytest.mark.xdist_group("sm_90")
def test_every_kernel_compiles_for_sm_90(triton_launches):
    assert_covers_every_kernel(triton_launches)


@pytest.mark.parametrize(
    "sm, sample",
    [(80, True), *(pytest.param(sm, False, marks=pytest.mark.slow) for sm in (80, 100))],
)
def test_every_kernel_compiles_for_other_architectures(sm, sample, tmp_path):
    pytest.importorskip("triton")
    assert_covers_every_kernel(compile_in_subprocess(sm, tmp_path, sample=sample))


@pytest.fixture(scope="module")
def variant_counts():
    pytest.importorskip("triton")
    return json.loads(run_without_interpreter("tests.support.variant_counts"))


@pytest.mark.oldest_torch
@pytest.mark.xdist_group("variant_counts")
def test_key_and_p_do_not_recompile(variant_counts):
    counts = variant_counts["key and p"]
    assert len(counts) > 20
    assert not [name for name, (first, second) in counts.items() if not 0 < first == second]


@pytest.mark.oldest_torch
@pytest.mark.xdist_group("variant_counts")
def test_dynamic_sizes_need_at_most_five_variants(variant_counts):
    """Forward may have five variants in total, and backward five more of each kernel."""
    counts = variant_counts["sizes"]
    assert len(counts) > 50
    assert not {name: values for name, values in counts.items() if not 1 <= max(values) <= 5}
