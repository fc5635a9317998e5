"""The kernels of backends/contract.py in Triton. This package installs as regkernels._triton.

Kernels work on tiles of [packs, 8] elements: a row is one Philox call, and one 16-byte access for
bf16. Loops that need no pipelining are `while` loops: Triton 3.6's interpreter fails on a `range`
of tensors under recent NumPy.
"""

from .attention import attention_forward
from .attention_backward import attention_backward
from .attention_masks import prepare_attention, sample_attention_bits
from .augment import augment
from .concrete_dropout import concrete_dropout
from .cross_entropy import cross_entropy, cross_entropy_backward
from .cutmix import paste_boxes
from .cutout import cutout
from .dropblock import apply_block_mask, sample_block_mask
from .dropblock_add import dropblock_add_relu
from .dropconnect import dropconnect, dropconnect_backward
from .dropout import dropout
from .dropout_linear import dropout_linear, dropout_linear_backward
from .erase import erase_boxes
from .fused_dropout import apply_fused_block_mask, apply_fused_dropout
from .gaussian_sample import gaussian_sample
from .launching import cache_launches
from .mixup import blend, sample_mixup
from .noise import alpha_dropout, gaussian
from .norm import add_norm, add_norm_backward
from .packed_mask import pack_block_mask, sample_packed_mask
from .pooling import pool, unpool
from .rate_dropout import rate_dropout
from .render import render
from .render_mask import render_mask
from .sample_batch import sample_batch, sample_erase_regions
from .skipping import add_samples, add_samples_backward, gather_samples, sample_selection
from .spec_augment import sample_spec_augment_boxes
from .targets import mix_dense_targets
from .transform_params import sample_pipeline_params

__all__ = [
    "add_norm",
    "add_norm_backward",
    "add_samples",
    "add_samples_backward",
    "alpha_dropout",
    "apply_block_mask",
    "apply_fused_block_mask",
    "apply_fused_dropout",
    "attention_backward",
    "attention_forward",
    "augment",
    "blend",
    "concrete_dropout",
    "cross_entropy",
    "cross_entropy_backward",
    "cutout",
    "dropblock_add_relu",
    "dropconnect",
    "dropconnect_backward",
    "dropout",
    "dropout_linear",
    "dropout_linear_backward",
    "erase_boxes",
    "gather_samples",
    "gaussian",
    "gaussian_sample",
    "mix_dense_targets",
    "pack_block_mask",
    "paste_boxes",
    "pool",
    "prepare_attention",
    "rate_dropout",
    "render",
    "render_mask",
    "sample_attention_bits",
    "sample_batch",
    "sample_block_mask",
    "sample_erase_regions",
    "sample_mixup",
    "sample_packed_mask",
    "sample_pipeline_params",
    "sample_selection",
    "sample_spec_augment_boxes",
    "unpool",
]

globals().update({name: cache_launches(globals()[name]) for name in __all__})
