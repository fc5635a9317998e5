"""Calls that launch the attention kernels' variants, for tests.support.triton_compiler."""

import inspect
import types
from unittest import mock

import torch
import triton

import regkernels as rk
from regkernels.backends import attention_config, loading
from regkernels.ops import attention_gpu

from ..support.triton_variants import dry_run


def launch_forward_and_backward(mask_type, width, length=512, dtype=torch.bfloat16, **options):
    """`options` are `keyed`, `group_size` and `bias_batch_size`."""
    module = loading.load_triton()
    launchers = {name: inspect.unwrap(getattr(module, name)) for name in module.__all__}
    kernels = types.SimpleNamespace(**launchers)
    query = torch.empty(2, length, 4, width, dtype=dtype).transpose(1, 2)
    keys = query[:, :: options.get("group_size", 1)]
    bias = query.new_empty(options.get("bias_batch_size", 1), 4, length, length)
    mask = torch.empty(2, 1, length, length, dtype=torch.bool)
    args = attention_gpu.GpuAttentionArgs(
        query,
        keys,
        keys,
        bias if mask_type == "bias" else None,
        mask if mask_type == "boolean" else None,
        0.1,
        rk.new_key(0),
        not options.get("keyed"),
        "upper_left" if mask_type == "causal" else "",
        None,
    )
    architecture = triton.runtime.driver.active.get_current_target().arch
    forward, backward = attention_gpu.gpu_attention_op, attention_gpu.gpu_attention_backward_op
    with dry_run(), mock.patch.object(attention_gpu, "get_architecture", lambda _: architecture):
        forward.launch(kernels, outputs := forward.allocate(args), args)
        saved = attention_gpu.GpuAttentionSaved(args, outputs)
        backward_args = attention_gpu.GpuAttentionBackwardArgs(query, saved, mask_type == "bias")
        backward.launch(kernels, backward.allocate(backward_args), backward_args)


def _label(*args, **options):
    label = " ".join(map(str, [*args, *options.values()]))
    return label, lambda: launch_forward_and_backward(*args, **options)


def generate_sample_calls():
    yield _label("none", 64)
    yield _label("boolean", 16, 197, keyed=True, group_size=2)


def generate_largest_calls():
    """Each default tile with its largest operands. A bias takes the most shared memory."""
    for width in 64, 128, 256:
        yield _label("bias", width, 197)
        yield _label("bias", width, 197, torch.float32, keyed=True)


def generate_tuned_calls():
    """Each mask at width 64, and every case that was measured on sm_90."""
    names = {"none 64", "causal 64", "boolean 64", "bias 64", "causal 128"}
    for name in sorted(names | set(attention_config.CONFIG.get("sm_90", ()))):
        mask_type, width = name.split()
        yield _label(mask_type, int(width))
        yield _label(mask_type, int(width), 437, group_size=2, bias_batch_size=2)
