"""Regularization layers, rate schedulers, and functions that add layers to a model."""

from torch.nn.modules.module import register_module_module_registration_hook

from .._patching.transforms import Conversion
from .augment import BatchAugment
from .child_checks import check_child_is_called
from .concrete_dropout import ConcreteDropout
from .cross_entropy import CrossEntropyLoss
from .cutmix import CutMix
from .cutout import Cutout
from .depth import DropPath, StochasticDepth, StochasticResidual, depth_rates
from .dropblock import DropBlock1d, DropBlock2d, DropBlock3d
from .dropconnect import DropConnectLinear
from .dropout import Dropout, Dropout1d, Dropout2d, Dropout3d, LockedDropout
from .dropout_linear import DropoutLinear
from .erase import RandomErasing
from .fused_dropout import ActivationDropout, DropoutAdd
from .fx import register_leaf_layers
from .gaussian_sample import FastDropoutLinear, VariationalConv2d, VariationalLinear
from .mixup import Mixup
from .noise import AlphaDropout, FeatureAlphaDropout, GaussianDropout, GaussianNoise
from .norm import DropoutAddLayerNorm, DropoutAddRMSNorm
from .pooling import FractionalMaxPool2d, FractionalMaxPool3d, StochasticPool2d
from .resnet import add_dropblock
from .schedule import DropBlockScheduler, RateScheduler
from .spec_augment import SpecAugment
from .weight_drop import WeightDrop, WeightNoise

__all__ = [
    "ActivationDropout",
    "AlphaDropout",
    "BatchAugment",
    "ConcreteDropout",
    "Conversion",
    "CrossEntropyLoss",
    "CutMix",
    "Cutout",
    "DropBlock1d",
    "DropBlock2d",
    "DropBlock3d",
    "DropBlockScheduler",
    "DropConnectLinear",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "DropoutAdd",
    "DropoutAddLayerNorm",
    "DropoutAddRMSNorm",
    "DropoutLinear",
    "FastDropoutLinear",
    "FeatureAlphaDropout",
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
    "GaussianDropout",
    "GaussianNoise",
    "LockedDropout",
    "Mixup",
    "RandomErasing",
    "RateScheduler",
    "SpecAugment",
    "StochasticDepth",
    "StochasticPool2d",
    "StochasticResidual",
    "VariationalConv2d",
    "VariationalLinear",
    "WeightDrop",
    "WeightNoise",
    "add_dropblock",
    "depth_rates",
]

register_leaf_layers(globals()[name] for name in __all__)
register_module_module_registration_hook(check_child_is_called)
