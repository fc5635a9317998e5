"""A signal interrupts a long-running CPU kernel, and later calls still work."""

import signal

import pytest
import torch

import regkernels as rk
from regkernels.backends import loading

pytestmark = pytest.mark.native
baseline_kernels = loading.load_cpu("baseline")


class HandlerError(Exception):
    pass


def run_dropconnect(out):
    x = torch.ones(len(out), 8192)
    baseline_kernels.dropconnect(out, x, x[: out.shape[1]], None, rk.new_key(0), 0.5, 0, 0)


def run_dropconnect_backward_on_one_strip(out):
    grad, weight = torch.ones(len(out), 2048), torch.ones(2048, out.shape[1])
    x, empty_grad_weight = torch.ones_like(out), torch.empty(0)
    baseline_kernels.dropconnect_backward(
        out, empty_grad_weight, grad, x, weight, rk.new_key(0), 0.5, 0
    )


def run_pooling_on_one_plane(out):
    x, indices = torch.ones(1, 1, 2048, 2048), torch.empty(out.shape, dtype=torch.int32)
    baseline_kernels.pool(out, indices, x, rk.new_key(0), None, (1, 256, 256), (), 0)


@pytest.mark.parametrize(
    "kernel, shape",
    [
        (run_dropconnect, (1024, 1024)),
        (run_dropconnect_backward_on_one_strip, (2**14, 64)),
        (run_pooling_on_one_plane, (1, 1, 1024, 1024)),
    ],
)
def test_signal_interrupts_kernel_before_it_completes(kernel, shape):
    """Each kernel would run for seconds. The handler raises once the first element is written."""
    out = torch.full(shape, torch.nan)
    first = out.view(-1)[:1].numpy()

    def raise_if_started(*_):
        if first[0] == first[0]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise HandlerError

    previous_handler = signal.signal(signal.SIGALRM, raise_if_started)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        with pytest.raises(HandlerError):
            kernel(out)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert out.view(-1)[-1].isnan()
    assert rk.dropout(torch.ones(2**20), 0.5).mean().item() == pytest.approx(1, abs=0.01)
