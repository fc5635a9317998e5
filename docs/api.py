"""Generates docs/api.md from the docstrings: `make docs`."""

import inspect
import re
from pathlib import Path
from typing import Any

import regkernels as rk

PAGE = Path(__file__).with_suffix(".md")

INTRODUCTION = """\
# API

Generated from the docstrings by `make docs`. Examples assume `import torch, regkernels as rk`.

## Rules for every op

- `p` is the probability of dropping; `prob` is the probability that a sample is augmented.
- Ops accept float32, float16, bfloat16 and float64, and image ops also uint8. Arithmetic is in
  float32 or wider and is rounded once.
- Any strides and empty tensors are supported. A dense input's memory order is preserved.
- Cutout, erasing and CutMix accept NCHW images or torchvision's `tv_tensors`, whose type they
  preserve. For other shapes pass `spatial_dims`: boxes span that many trailing dimensions, and are
  shared by the dimensions between those and the batch.
- `key=` fixes the random values; see [Randomness](randomness.md).
- In the dropout family, `p=0` or `training=False` drops nothing and does not advance the generator,
  and `p=1` drops everything. Masks multiply, so a dropped NaN or infinity gives NaN. Boxes
  overwrite.
- `p` may be a one-element tensor, which can change without recompilation or graph recapture. It is
  clamped to [0, 1] and gets no gradient.
- `inplace=True` gives the same values and, in eager mode, allocates nothing of the input's size.
- An invalid argument raises `ValueError` or `TypeError` before anything is written. An invalid
  value in `perm`, `target` or a `lam` tensor raises on the CPU, and is a device assertion on a GPU.
- On a GPU, ops use their input's device and the current stream, and never synchronize.
- `rk.reference` is the pure-PyTorch specification that the kernels are tested against.
"""

SECTIONS = {
    "Masks": "dropout dropout_mask stochastic_depth dropblock dropblock_mask dropconnect",
    "Fused dropout": "dropout_add activation_dropout dropout_add_layer_norm"
    " dropout_add_rms_norm dropout_linear scaled_dot_product_attention",
    "Augmentation and loss": "cutout random_erase spec_augment mixup cutmix Mixed MixedWithMask"
    " nn.BatchAugment mix_targets cross_entropy compat.TimmMixup compat.FastCollateMixup"
    " compat.RandomErasing compat.MixUp compat.CutMix",
    "Noise, pooling and penalties": "alpha_dropout gaussian_dropout gaussian_noise"
    " fractional_max_pool2d fractional_max_pool3d stochastic_pool2d elastic_net elastic_net_grad_"
    " gradient_noise_ regularize",
    "Learned and approximate noise": "concrete_dropout nn.ConcreteDropout gaussian_sample"
    " nn.VariationalLinear nn.VariationalConv2d nn.FastDropoutLinear",
    "Whole models": "enable disable explain convert revert nn.Conversion mc_dropout"
    " nn.add_dropblock nn.RateScheduler nn.DropBlockScheduler nn.depth_rates",
    "Keys and backends": "new_key use_backend",
}


def _format_parameters(value: Any) -> str:
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", text)


def _format_entry(name: str) -> str:
    module, _, attribute = name.rpartition(".")
    value = getattr(getattr(rk, module) if module else rk, attribute)
    prose, prompt, example = inspect.cleandoc(value.__doc__).partition(">>>")
    text = f"### `rk.{name}`\n\n`{attribute}{_format_parameters(value)}`\n\n{prose.strip()}\n"
    return text + (f"\n```pycon\n{prompt}{example}\n```\n" if example else "")


def generate_page() -> str:
    sections = {title: names.split() for title, names in SECTIONS.items()}
    listed_names = {name for names in sections.values() for name in names}
    stages = sorted(rk.augment.__all__, key=lambda name: name != "Compose")
    sections["Input pipelines"] = [f"augment.{name}" for name in stages]
    sections["Layers"] = [
        f"nn.{name}" for name in rk.nn.__all__ if f"nn.{name}" not in listed_names
    ]
    parts = [INTRODUCTION]
    for title, names in sections.items():
        parts += [f"## {title}\n", *map(_format_entry, names)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(generate_page())
