from collections.abc import Sequence

from torch import Tensor

from ._utils.types import KeyWords

def describe_images(images: list[Tensor], /) -> tuple[list[tuple[int, int]], list[int], int]:
    """Returns each tensor's last two sizes, the index of the first tensor with each combination of
    dtype, device and leading sizes, and the largest stride of a last dimension."""

def write_layout_table(out: Tensor, images: list[Tensor], /) -> None:
    """Writes int64[N, 5]: each tensor's byte offset from the first, and its strides as T, C, H, W.
    A missing dimension and a single channel have stride 0."""

def generate_uniforms(out: Tensor, key: KeyWords, offset: int, groups_per_sample: int, /) -> None:
    """Writes float64[N, 4] in (0, 1): group `n * groups_per_sample` from position `offset`."""

def evaluate_options(
    out: Tensor,
    samples: Sequence[int],
    inputs: Tensor,
    selections: Tensor,
    key: KeyWords,
    instructions: Tensor,
    constants: Tensor,
    sources: Tensor,
    /,
) -> list[int]:
    """Evaluates a `StageTrace` (augment/templates.py) on `inputs[n]` for each n in `samples`, and
    returns those for which a guard fails. For the others, `out[n, i]` receives the option that the
    sample chooses from `selections[i]`, which is (first option, option count, choice offset)."""
