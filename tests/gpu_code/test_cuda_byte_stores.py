"""The CUDA kernels convert float results to uint8 by value.

ptxas 12.8 can miscompile a byte store of the bits of `value + 2 ** 23`. Only the SASS shows this.
"""

import pytest

from regkernels.backends import loading

from ..support import sass


def test_uint8_kernels_convert_by_value():
    module = loading.load_cuda()
    if module is None or "sm_90" not in module.architectures.split():
        pytest.skip("the CUDA kernels were not built for sm_90")
    kernels = sass.read_kernels(module.__file__, "sm_90")
    uint8_kernels = [kernel for kernel in kernels if "<unsigned char" in kernel.name]
    assert uint8_kernels
    for kernel in uint8_kernels:
        assert kernel.count(r"F2IP?\.U8") > 0, kernel.name
        assert not any("8388608" in instruction.operands for instruction in kernel.code), (
            kernel.name
        )
