"""Pure-PyTorch reference implementations, which specify the kernels' results.

They are slow, and differentiable by autograd. They take an explicit key and do not validate their
arguments.
"""

from .attention import attention
from .augment import augment, move
from .concrete_dropout import concrete_dropout
from .cross_entropy import cross_entropy_rows
from .cutmix import paste
from .cutout import cutout, cutout_boxes, fill_boxes
from .dropblock import dropblock, dropblock_mask
from .dropconnect import dropconnect, dropconnect_mask
from .dropout import dropout, dropout_mask
from .dropout_linear import dropout_linear
from .erase import erase
from .gaussian_sample import gaussian_sample
from .mixup import blend, mixup, mixup_parameters
from .noise import alpha_dropout, gaussian
from .norm import norm
from .pooling import pool
from .rate_dropout import rate_dropout
from .sample_batch import batch_parameters

__all__ = [
    "alpha_dropout",
    "attention",
    "augment",
    "batch_parameters",
    "blend",
    "concrete_dropout",
    "cross_entropy_rows",
    "cutout",
    "cutout_boxes",
    "dropblock",
    "dropblock_mask",
    "dropconnect",
    "dropconnect_mask",
    "dropout",
    "dropout_linear",
    "dropout_mask",
    "erase",
    "fill_boxes",
    "gaussian",
    "gaussian_sample",
    "mixup",
    "mixup_parameters",
    "move",
    "norm",
    "paste",
    "pool",
    "rate_dropout",
]
