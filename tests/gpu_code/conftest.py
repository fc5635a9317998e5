import pytest

from ..support.triton_compiler import compile_in_subprocess


@pytest.fixture(scope="session")
def triton_launches(tmp_path_factory):
    """Maps each call's label to the kernels that it launches on sm_90."""
    pytest.importorskip("triton")
    return compile_in_subprocess(90, tmp_path_factory.mktemp("sm_90"))
