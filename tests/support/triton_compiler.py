"""Compiles the Triton kernels that a table of op calls launches, without a GPU.

Triton selects the interpreter or the compiler at import time, so this runs in a separate process:

    python -m tests.support.triton_compiler CAPABILITY DIRECTORY [MODULE:GENERATOR] [--sample]

It writes DIRECTORY/index.json, which maps each call's label to the kernels that it launched.
"""

import argparse
import importlib
import json
import math
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import torch

import regkernels as rk
from regkernels.backends import cpu_kernels
from regkernels.ops import dropblock_add, packed_mask, skipping

from .backends import ROOT, override_cpu_kernels
from .cases import CASES
from .tensors import to_layout
from .triton_variants import TritonDryRunKernels, add_launch_callback, set_compile_target

# (label, dtype, layout, a function that maps each size of the case's shapes to the size to use)
DENSE_INPUTS = [
    ("bf16", torch.bfloat16, "contiguous", lambda size: size * 16),
    ("float32", torch.float32, "contiguous", lambda size: size * 16),
]
OTHER_INPUTS = [
    ("float16 channels_last", torch.float16, "channels_last", lambda size: size * 2),
    ("float64 odd", torch.float64, "every_other", lambda size: size + 1),
]
DOT_KERNELS = "dropout_linear"
SKIPPED_IN_SAMPLE = "float32|float16|tensor key"
TYPICAL_POOLS = {
    "fractional": lambda x: rk.fractional_max_pool2d(x, 2, output_ratio=0.7),
    "stochastic": lambda x: rk.stochastic_pool2d(x, 2),
}
TYPICAL_AUGMENTATIONS = {
    "erasing": {"erase_prob": 0.5},
    "mixing": {"erase_prob": 0.5, "mixup_alpha": 1.0},
    "noise": {"erase_prob": 0.5, "fill": "normal"},
}


def run_without_interpreter(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, env=environment)


def compile_in_subprocess(capability, output_directory, call_generator=None, sample=False):
    """`call_generator` replaces `generate_calls`. With `sample`, only the first variant of each
    kernel is compiled, and the variants that use tl.dot, whose code differs by architecture."""
    options = [f"{call_generator.__module__}:{call_generator.__name__}"] if call_generator else []
    options += ["--sample"] if sample else []
    run_without_interpreter("tests.support.triton_compiler", capability, output_directory, *options)
    return json.loads((output_directory / "index.json").read_text())


def run_forward_backward(case, inputs, **options):
    out = case.call(*inputs, **options)
    if out.requires_grad:
        torch.autograd.grad(out, inputs, torch.empty_like(out))


def skip_samples(x):
    """Adds to a residual without a scale, and to a float32 residual with one."""
    selection = skipping.choose_samples(x, 0.5, 2, True)
    x = skipping.add_samples(*skipping.fork_samples(x, selection), selection)
    dim = min(range(1, x.dim()), key=x.stride)
    scale = torch.ones(x.shape[dim], requires_grad=True)
    return skipping.add_samples(x, skipping.gather_samples(x, selection), selection, scale, dim)


def add_dropblocks(x):
    mask = rk.nn.DropBlock2d(0.1, 3).sample_mask(x)
    return dropblock_add.dropblock_add_relu(x, x, mask, mask)


def generate_calls():
    """Yields (label, function) pairs whose calls together launch every kernel."""
    for case in filter(lambda case: case.gpu_kernels, CASES):
        for label, dtype, layout, resize in DENSE_INPUTS + OTHER_INPUTS:
            shapes = [[resize(size) for size in shape] for shape in case.shapes]
            inputs = [
                to_layout(torch.empty(s, dtype=dtype), layout).requires_grad_() for s in shapes
            ]
            yield f"{case.name} {label}", lambda c=case, x=inputs: run_forward_backward(c, x)
            if case.in_place:
                detached = [x.detach() for x in inputs]
                yield (
                    f"{case.name} {label} in place",
                    lambda c=case, x=detached: run_forward_backward(c, x, inplace=True),
                )
        options = {"key": rk.new_key(0), **({"p": torch.tensor(0.1)} if case.takes_p else {})}
        yield (
            f"{case.name} tensor key and p",
            lambda c=case, o=options: run_forward_backward(c, c.make_inputs(), **o),
        )
    for width in 1001, 12288:
        row = torch.empty(2, width, dtype=torch.bfloat16, requires_grad=True)
        yield (
            "wide and odd rows",
            lambda x=row: rk.dropout_add_layer_norm(x, x.float(), x[0], x[0], 0.1)[0].backward(x),
        )
    yield "wide and odd rows", lambda x=row: rk.dropout_add_rms_norm(x, x, x[0], 0.1)[0].backward(x)
    for name in "relu", "gelu_tanh", "silu":
        yield (
            "activations",
            lambda x=row, name=name: rk.activation_dropout(x, 0.1, activation=name).backward(x),
        )
    images = torch.empty(4, 3, 32, 32, dtype=torch.uint8)
    yield (
        "uint8",
        lambda: (rk.mixup(images), rk.cutout(images, 8), rk.cutout(images, 8, inplace=True)),
    )
    all_stages = {
        "padding": 4,
        "flip": 0.5,
        "quarter_turns": True,
        "mixup_alpha": 1,
        "cutmix_alpha": 1,
    }
    for stages in (
        {},
        {**all_stages, "cutout": 8},
        {**all_stages, "erase_prob": 1, "fill": "normal", "memory_format": torch.channels_last},
    ):
        yield "augment", lambda stages=stages: rk.nn.BatchAugment(**stages)(images)
    pipeline = rk.augment.ElasticTransform(), rk.augment.RandomEqualize(), rk.augment.CutMix()
    yield "pipeline", lambda: rk.augment.Compose(pipeline)(list(images), mask=images[:, 0].long())
    yield "AugMix", lambda: rk.augment.Compose([rk.augment.AugMix(1, 1, 1)])(images)
    yield (
        "per channel",
        lambda: [rk.random_erase(images, fill=(1, 2, 3), inplace=i) for i in (False, True)],
    )
    yield (
        "fixed pooling samples",
        lambda: rk.fractional_max_pool3d(
            images.float(), 2, 2, _random_samples=torch.zeros(1, 4, 3)
        ),
    )
    yield (
        "unmixed weighted loss",
        lambda: rk.cross_entropy(
            row, torch.zeros(2, dtype=torch.int64), weight=row.detach()[0]
        ).backward(),
    )
    logits, labels = torch.empty(2, 50257).bfloat16().requires_grad_(), torch.arange(2)
    yield "wide loss", lambda: rk.cross_entropy(logits, labels, perm=labels, lam=0.5).backward()
    yield "masks", lambda: (rk.dropout_mask((99,), 0.1), rk.dropblock_mask((2, 2, 9), 0.1, 1))
    for shape in (64, 512), (3, 5):
        key, words = rk.new_key(0), torch.zeros(1024, dtype=torch.int32)
        yield (
            "packed mask",
            lambda s=shape, k=key: packed_mask.make_packed_dropout_mask(k, s, (), k, 0.1, 0, True),
        )
        yield "packed mask", lambda s=shape, w=words: packed_mask.make_packed_block_mask(w, s, ())
    feature_maps = torch.empty(2, 4, 56, 56, requires_grad=True)
    for name, pool in TYPICAL_POOLS.items():
        yield f"typical {name}", lambda pool=pool: (out := pool(feature_maps)).backward(out)
    for name, stages in TYPICAL_AUGMENTATIONS.items():
        yield (
            f"typical {name}",
            lambda s=stages: rk.nn.BatchAugment(padding=4, flip=0.5, **s)(images),
        )
    rows = torch.empty(4096, 768, dtype=torch.bfloat16, requires_grad=True)
    yield (
        "typical norm",
        lambda: rk.dropout_add_rms_norm(rows, rows, rows[0], 0.1)[0].backward(rows),
    )
    for label, dtype, layout, resize in DENSE_INPUTS + OTHER_INPUTS:
        x = to_layout(torch.empty([resize(4)] * 4, dtype=dtype), layout).requires_grad_()
        for name, call in ("skipping", skip_samples), ("dropblock_add_relu", add_dropblocks):
            yield f"{name} {label}", lambda call=call, x=x: (out := call(x)).backward(out)
    perm, lam = torch.arange(4), torch.ones(4)
    yield (
        "fixed perm and lam",
        lambda: [mix(images, perm=perm, lam=lam) for mix in (rk.mixup, rk.cutmix)],
    )
    yield "targets", lambda: rk.mix_targets(perm, perm, lam, 1000)
    yield "lengths of spectra", lambda: rk.spec_augment(images, lengths=perm)
    one_element = torch.empty(1, 1, 1, requires_grad=True)
    for op in (
        rk.dropout,
        lambda x: rk.dropblock(x, 0.1, 1),
        lambda x: rk.cutout(x, 1, spatial_dims=1),
        lambda x: rk.mixup(x).x,
        lambda x: rk.dropconnect(x, x[0], x[0, 0]),
    ):
        yield (
            "sizes of 1, which Triton specializes",
            lambda op=op: op(one_element).sum().backward(),
        )


def get_trip_count(name, args_by_name):
    """Returns the trip count of a program's loop over rows."""
    if name == "add_norm_backward_kernel":
        return math.ceil(args_by_name["rows_per_program"] / args_by_name["BLOCK_ROWS"])
    return args_by_name.get("chunk_rows", 1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int)
    parser.add_argument("directory", type=Path)
    parser.add_argument("generator", type=pkgutil.resolve_name, nargs="?", default=generate_calls)
    parser.add_argument("--sample", action="store_true")
    options = parser.parse_args()
    set_compile_target(options.capability)
    compile_kernel = importlib.import_module("regkernels._triton.launching").compile_kernel
    output_directory, index, launched, compiled_names = options.directory, {}, [], set()

    def compile_and_record(request):
        name = request.kernel.__name__
        if options.sample and name in compiled_names and not re.search(DOT_KERNELS, name):
            return
        compiled_names.add(name)
        kernel = compile_kernel(request)
        cubin = output_directory / f"{kernel.hash}.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        args_by_name = dict(zip(request.kernel.arg_names, request.args, strict=True))
        packs = args_by_name.get("BLOCK_PACKS", 0) * (
            args_by_name["BLOCK_ROWS"] if "add_norm" in name else 1
        )
        warps = kernel.metadata.num_warps
        launched.append(
            {
                "name": kernel.name,
                "cubin": str(cubin),
                "elements_per_thread": packs * 8 / (32 * warps),
                "has_byte_tensor": bool(re.search(r"!tt\.ptr<i8>", kernel.asm["ttir"])),
                "is_backward": torch._C._current_graph_task_id() != -1,
                "warps": warps,
                "shared_bytes": kernel.metadata.shared,
                "trips": get_trip_count(kernel.name, args_by_name),
                "programs": math.prod(request.grid),
            }
        )

    add_launch_callback(compile_and_record)
    with override_cpu_kernels(TritonDryRunKernels(cpu_kernels)):
        for label, call in options.generator():
            if options.sample and re.search(SKIPPED_IN_SAMPLE, label):
                continue
            call()
            index.setdefault(label, []).extend(launched)
            launched.clear()
    (output_directory / "index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    main()
