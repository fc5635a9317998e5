"""The attention kernels' tile sizes, and the cases in which they were measured faster than PyTorch.

attention_config.json has a section for each measured architecture, which `python -m
bench.tune_attention --write` fills, and a default section that fits 99 KiB of shared memory.
"""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

MaskType = Literal["none", "causal", "boolean", "bias"]

MAX_WIDTH = 256
CONFIG_PATH = Path(__file__).with_suffix(".json")
CONFIG: dict[str, dict[str, Any]] = json.loads(CONFIG_PATH.read_text())


class Tile(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    max_registers: int  # 0 leaves it to the compiler

    def get_launch_options(self) -> dict[str, Any]:
        return {
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "registers": self.max_registers or None,
        }


class Tiles(NamedTuple):
    forward: Tile
    grad_query: Tile
    grad_key_value: Tile


def get_case_name(mask_type: MaskType, width: int) -> str:
    return f"{mask_type} {width}"


def select_tiles(architecture: int, mask_type: MaskType, width: int, is_tuned: bool) -> Tiles:
    """`is_tuned` says that the call is like the measured ones: 16-bit, with the factor mask."""
    case = CONFIG.get(f"sm_{architecture}", {}).get(get_case_name(mask_type, width))
    if case is None or not is_tuned:
        block_width = max(1 << (width - 1).bit_length(), 64)
        case = CONFIG["default"][f"{'tuned' if is_tuned else 'other'} {block_width}"]
    return Tiles(*(Tile(*tile) for tile in case["tiles"]))


def get_min_faster_size(architecture: int, mask_type: MaskType, width: int) -> int | None:
    """Returns the number of scores from which the kernel is faster, or None if it is not known
    to be."""
    case = CONFIG.get(f"sm_{architecture}", {}).get(get_case_name(mask_type, width))
    return None if case is None else case["min_faster_size"]
