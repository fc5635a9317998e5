"""`python -m regkernels` lists the available backends and checks each against the reference."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import regkernels as rk
from regkernels import backends
from regkernels.backends import loading

CHECKS: dict[str, Callable[..., Tensor]] = {
    "dropout": lambda x, key: rk.dropout(x, 0.3, key=key),
    "dropblock": lambda x, key: rk.dropblock(x, 0.3, 3, key=key),
    "dropconnect": lambda x, key: rk.dropconnect(x, x[0, 0], x[0, 0, :, 0], 0.3, key=key),
    "cutout": lambda x, key: rk.cutout(x, 4, key=key),
    "mixup": lambda x, key: rk.mixup(x, per_sample=True, key=key).x,
}


def describe_build() -> list[str]:
    cuda = loading.load_cuda()
    triton = loading.load_triton() and sys.modules["triton"].__version__
    instruction_set = loading.get_supported_instruction_sets()[-1]
    return [
        f"regkernels {rk.__version__} on torch {torch.__version__}",
        f"  CPU kernels:  {instruction_set}, {torch.get_num_threads()} threads",
        f"  CUDA kernels: {cuda.architectures if cuda else 'not built'}",
        f"  Triton:       {triton or 'not installed'}",
    ]


@functools.cache
def run_check(op: str, backend: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the op's output and input gradient, on the CPU."""
    x = torch.linspace(-1, 1, 4 * 3 * 9 * 16).view(4, 3, 9, 16).to(device).requires_grad_()
    with rk.use_backend(backend):
        out = CHECKS[op](x, rk.new_key(1, device=device))
        (grad,) = torch.autograd.grad(out.square().mean(), x)
    return out.detach().cpu(), grad.cpu()


def find_failures(backend: str, device: torch.device) -> list[str]:
    failures = []
    for op in CHECKS:
        try:
            expected = run_check(op, "reference", torch.device("cpu"))
            torch.testing.assert_close(run_check(op, backend, device), expected)
        except Exception as error:  # A failing backend must not prevent checking the others.
            failures.append(f"{op}: {str(error).strip().splitlines()[0]}")
    return failures


def main() -> int:
    print("\n".join(describe_build()))
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    passed = True
    for device in [torch.device("cpu"), *gpus]:
        model = f" ({torch.cuda.get_device_name(device)})" if device in gpus else ""
        print(f"{device}{model}: uses the {backends.get_backend_name(device)} backend")
        for name in ("cpu", "cuda", "triton"):
            if reason := backends.get_unavailable_reason(name, device):
                print(f"  {name:7}unavailable: {reason}")
            elif failures := find_failures(name, device):
                passed = False
                print(f"  {name:7}FAILED: {'; '.join(failures)}")
            else:
                print(f"  {name:7}matches the reference: {', '.join(CHECKS)}")
    if not gpus:
        print("no GPU is visible to PyTorch")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
