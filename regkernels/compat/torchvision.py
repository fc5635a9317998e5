"""torchvision's MixUp and CutMix, which accept a batch in nested tuples, lists and dicts."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._dispatch.keys import resolve_key
from .._torch_compat.tensors import tree_flatten, tree_unflatten
from .._utils import spatial
from .._utils.checks import check_choice, check_positive, to_python_value
from ..ops.cross_entropy import mix_targets
from ..ops.sample_batch import BatchConfig, MixingConfig, sample_batch_parameters
from .mixing import MixParams, get_sampling_shape, mix_images

PyTree = Any
_IMAGE_TYPE_NAMES = ("Image", "Video")


def _find_default_labels(batch: PyTree) -> object:
    """Returns the second input or, in a dict, the entry "labels" or one containing "label"."""
    candidate = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else batch
    if isinstance(candidate, Mapping):
        names = [name for name in candidate if "label" in str(name).lower()]
        if names:
            return candidate[min(names, key=lambda name: str(name).lower() != "labels")]
    elif candidate is not batch and isinstance(candidate, Tensor):
        return candidate
    raise ValueError(
        'the labels must be the second input, or a dict entry whose key contains "label";'
        " pass labels_getter= for other structures"
    )


def _find_images(leaves: list[object], labels: Tensor) -> list[Tensor]:
    """Returns every Image and Video or, if there is none, the first plain tensor."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf is not labels]
    unsupported = [type(leaf).__name__ for leaf in leaves if type(leaf).__module__[:4] == "PIL."]
    unsupported += [
        type_name
        for type_name in map(spatial.get_tv_tensor_name, tensors)
        if type_name and type_name not in _IMAGE_TYPE_NAMES
    ]
    if unsupported:
        raise ValueError(
            f"the inputs must contain only image or video tensors, got {unsupported[0]}"
        )
    images = [tensor for tensor in tensors if spatial.get_tv_tensor_name(tensor)] or tensors[:1]
    if not images:
        raise TypeError("the inputs must contain images, got only labels")
    return images


class _TorchvisionMixing(torch.nn.Module):
    is_cutmix: ClassVar[bool]
    labels_getter: str | Callable[[PyTree], object] | None = "default"

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels_getter: str | Callable[[PyTree], object] | None = "default",
    ) -> None:
        super().__init__()
        if not callable(labels_getter):
            check_choice("labels_getter", labels_getter, ("default", None))
        self.alpha = check_positive("alpha", alpha)
        self.num_classes = to_python_value("num_classes", num_classes)
        self.labels_getter = labels_getter

    def _find_labels(self, batch: PyTree, leaves: list[object]) -> Tensor:
        getter = self.labels_getter
        labels = getter(batch) if callable(getter) else getter and _find_default_labels(batch)
        if not isinstance(labels, Tensor) or not any(leaf is labels for leaf in leaves):
            raise ValueError(f"labels must be a tensor of the batch, got {type(labels).__name__}")
        if labels.dim() not in (1, 2):
            raise ValueError(f"labels must be N or N, classes, got shape {tuple(labels.shape)}")
        if self.num_classes is None and labels.dim() == 1:
            raise ValueError("num_classes must be given for integer labels, got None")
        return labels

    def forward(self, *inputs: PyTree) -> PyTree:
        batch = inputs[0] if len(inputs) == 1 else inputs
        (leaves, tree_spec), alpha = tree_flatten(batch), check_positive("alpha", self.alpha)
        labels = self._find_labels(batch, leaves)
        mixing = MixingConfig(alpha, alpha, 1.0, float(self.is_cutmix))
        images, sample_count, device = _find_images(leaves, labels), labels.shape[0], labels.device
        shape = get_sampling_shape(images[0], mixing)
        for x in images:
            if get_sampling_shape(x, mixing) != (sample_count, *shape[1:]):
                raise ValueError(
                    f"images must have equal sizes and a batch size of {sample_count}, like labels,"
                    f" got {tuple(x.shape)}"
                )
        params = sample_batch_parameters(resolve_key(None, device), shape, BatchConfig(mixing))
        perm = torch.arange(sample_count, device=device).roll(1)
        soft_labels = mix_targets(labels, perm, params.lam, self.num_classes or labels.shape[1])

        def mix_leaf(leaf: object) -> object:
            if leaf is labels:
                return soft_labels.to(labels.dtype) if labels.is_floating_point() else soft_labels
            if not isinstance(leaf, Tensor) or not any(leaf is x for x in images):
                return leaf
            weights, boxes = params.weights.to(leaf.device), params.mix_boxes.to(leaf.device)
            return mix_images(
                leaf, perm.to(leaf.device), mixing, MixParams(params.lam, weights, boxes)
            )

        return tree_unflatten(map(mix_leaf, leaves), tree_spec)


class MixUp(_TorchvisionMixing):
    """`torchvision.transforms.v2.MixUp` on a batch and its labels. Sample i's partner is i - 1."""

    is_cutmix = False


class CutMix(_TorchvisionMixing):
    """`torchvision.transforms.v2.CutMix` on a batch and its labels. Sample i's partner is i - 1."""

    is_cutmix = True
