"""Small image data sets, as uint8 tensors N, 1, H, W with int64 labels."""

import gzip
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor


class Split(NamedTuple):
    images: Tensor
    labels: Tensor

    def to(self, device: str) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))


def load_digits() -> tuple[Split, Split]:
    """Loads scikit-learn's 1,797 8x8 UCI handwritten digits (Alpaydin and Kaynak)."""
    from sklearn import datasets

    data = datasets.load_digits()
    images, labels = torch.tensor(data.images * 15).byte()[:, None], torch.tensor(data.target)
    is_test = torch.arange(len(labels)) % 5 == 0
    return Split(images[~is_test], labels[~is_test]), Split(images[is_test], labels[is_test])


def load_fashion_mnist(directory: Path | None) -> tuple[Split, Split]:
    """Loads Fashion-MNIST (Xiao et al. 2017) from the .gz files in `directory`, or downloads it."""
    if directory is None:
        from torchvision.datasets import FashionMNIST

        directory = Path(FashionMNIST("build/data", download=True).raw_folder)

    def read_idx(name: str, header_bytes: int) -> Tensor:
        data = bytearray(gzip.decompress((directory / name).read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header_bytes)

    def read_split(prefix: str) -> Split:
        images = read_idx(f"{prefix}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
        return Split(images, read_idx(f"{prefix}-labels-idx1-ubyte.gz", 8).long())

    return read_split("train"), read_split("t10k")


@torch.no_grad()
def compute_accuracy(model: torch.nn.Module, split: Split) -> float:
    model.eval()
    predictions = torch.cat([model(batch / 255).argmax(dim=1) for batch in split.images.split(500)])
    return (predictions == split.labels).float().mean().item()
