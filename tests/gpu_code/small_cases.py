"""Launches every kernel on small inputs, to be run under compute-sanitizer."""

import sys

import torch

import regkernels as rk

from ..support.cases import CASES, compute_output_and_gradients
from ..support.tensors import to_layout


def main(device):
    for case in CASES:
        for backend in case.gpu_kernels if device == "cuda" else ["cpu"]:
            for size_increment, layout in (0, "contiguous"), (1, "odd_offset"):
                shapes = [[size + size_increment for size in shape] for shape in case.shapes]
                inputs = [
                    to_layout(x, layout)
                    for x in case.make_inputs(torch.bfloat16, device, shapes=shapes)
                ]
                with rk.use_backend(backend):
                    results = compute_output_and_gradients(case.call, inputs)
                    if case.in_place:
                        results.append(case.call(*(x.detach() for x in inputs), inplace=True))
                assert all(result.cpu().isfinite().all() for result in results)
            print(case.name, backend, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
