"""Fused regularization kernels for PyTorch."""

import pkgutil

# Python started in a checkout imports the sources, whose built parts are where pip put them.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import _pickle_compat, augment, compat, nn, reference
from ._dispatch.keys import new_key
from .backends import use_backend
from .integrations.convert import convert, revert
from .integrations.enable import disable, enable
from .integrations.explain import explain
from .integrations.mc_dropout import mc_dropout
from .ops.attention import scaled_dot_product_attention
from .ops.concrete_dropout import concrete_dropout
from .ops.cross_entropy import cross_entropy, mix_targets
from .ops.cutmix import MixedWithMask, cutmix
from .ops.cutout import cutout
from .ops.dropblock import dropblock, dropblock_mask
from .ops.dropconnect import dropconnect
from .ops.dropout import dropout, dropout_mask, stochastic_depth
from .ops.dropout_linear import dropout_linear
from .ops.erase import random_erase
from .ops.fused_dropout import activation_dropout, dropout_add
from .ops.gaussian_sample import gaussian_sample
from .ops.gradient_noise import gradient_noise_
from .ops.mixup import Mixed, mixup
from .ops.noise import alpha_dropout, gaussian_dropout, gaussian_noise
from .ops.norm import dropout_add_layer_norm, dropout_add_rms_norm
from .ops.penalty import elastic_net, elastic_net_grad_
from .ops.pooling import fractional_max_pool2d, fractional_max_pool3d, stochastic_pool2d
from .ops.regularize import regularize
from .ops.spec_augment import spec_augment
from .version import __version__ as __version__

__all__ = [
    "Mixed",
    "MixedWithMask",
    "activation_dropout",
    "alpha_dropout",
    "augment",
    "compat",
    "concrete_dropout",
    "convert",
    "cross_entropy",
    "cutmix",
    "cutout",
    "disable",
    "dropblock",
    "dropblock_mask",
    "dropconnect",
    "dropout",
    "dropout_add",
    "dropout_add_layer_norm",
    "dropout_add_rms_norm",
    "dropout_linear",
    "dropout_mask",
    "elastic_net",
    "elastic_net_grad_",
    "enable",
    "explain",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "gaussian_dropout",
    "gaussian_noise",
    "gaussian_sample",
    "gradient_noise_",
    "mc_dropout",
    "mix_targets",
    "mixup",
    "new_key",
    "nn",
    "random_erase",
    "reference",
    "regularize",
    "revert",
    "scaled_dot_product_attention",
    "spec_augment",
    "stochastic_depth",
    "stochastic_pool2d",
    "use_backend",
]

_pickle_compat.install_migrations()
