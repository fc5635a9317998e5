"""Compares a converted vision model with its original, when both drop the same samples.

Run it to check one small model from each of timm's families and transformers' supported ones:

    python -m tests.integrations.vision_sweep [FAMILY ...]
"""

import collections
import contextlib
import copy
import itertools
import math
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import timm
import torch
import transformers

import regkernels as rk
from regkernels.integrations.blocks import SkippingBlock
from regkernels.integrations.transformers import SKIPPING_MODELS
from regkernels.ops.skipping import choose_samples

BATCH_SIZE = 5
_MAX_PARAMETER_COUNT = 100_000_000
_SIZE_WORDS = "test_ atto zepto femto pico nano xxs tiny _ti _xs _t_ _t0 _b0 _s0 _m0 18 small _s"

_VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "image_size": 32,
    "patch_size": 8,
}
_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 3, "image_size": 32}
_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 2, 1]}
_TRANSFORMERS_OPTIONS = {
    "beit": {**_VIT, "use_relative_position_bias": True},
    "data2vec_vision": {**_VIT, "use_shared_relative_position_bias": True},
    "vitdet": {**_VIT, "pretrain_image_size": 32, "window_size": 3, "window_block_indices": [1]},
    "segformer": {**_STAGES, "num_attention_heads": [1, 1, 2, 2]},
}


def create_transformers_model(family, **options):
    model_type = {"data2vec_vision": "data2vec-vision", "donut_swin": "donut-swin"}.get(
        family, family.replace("maskformer_", "maskformer-")
    )
    sizes = _SWIN if "swin" in family else _STAGES if "convnext" in family else _VIT
    options = _TRANSFORMERS_OPTIONS.get(family, sizes) | {"drop_path_rate": 0.5} | options
    config = transformers.AutoConfig.for_model(model_type, **options)
    return transformers.AutoModel.from_config(config).train(), options.get("image_size", 32)


def _shorten_stages(model):
    """Keeps the first two blocks of each stage: the first may downsample or have a rate of 0."""
    for module in list(model.modules()):
        if type(module) in (torch.nn.Sequential, torch.nn.ModuleList) and len(module) > 2:
            shapes = [[p.shape for p in block.parameters()] for block in module]
            if shapes[1] and all(shape == shapes[1] for shape in shapes[2:]):
                del module[1:-1]


def create_timm_model(family):
    """Returns the family's smallest model by its name, and an image size that it accepts."""
    words = _SIZE_WORDS.split()
    name = min(
        timm.list_models(module=family),
        key=lambda name: next((i for i, word in enumerate(words) if word in name), len(words)),
    )
    with torch.device("meta"):
        parameter_count = sum(p.numel() for p in timm.create_model(name).parameters())
    if parameter_count > _MAX_PARAMETER_COUNT:
        raise ValueError(f"{name} has {parameter_count} parameters")
    default_size = getattr(timm.get_pretrained_cfg(name), "input_size", [224])[-1]
    error = None
    option_names = ("drop_path_rate", "img_size"), ("drop_path_rate",), ()
    for options, size, shortens in itertools.product(
        option_names, (64, default_size), (True, False)
    ):
        values = {"drop_path_rate": 0.5, "img_size": size}
        try:
            model = timm.create_model(name, **{key: values[key] for key in options})
            if shortens:
                _shorten_stages(model)
            with torch.no_grad():
                model.eval()(torch.zeros(1, 3, size, size))
            return model.train(), size
        except Exception as caught:
            error = caught
    raise error


def _choose_fixed_samples(x, p, count=None, rescale=True):
    """The selection is a function of the rate, so it does not depend on the order of the calls."""
    count = count or max(1, math.ceil((1 - p) * len(x) - 1e-9))
    return choose_samples(x, p, count, rescale, rk.new_key(hash(p), device=x.device))


def _drop_fixed_samples(x, p, *_):
    indices, _, weights = _choose_fixed_samples(x, p)
    factors = weights.new_zeros(len(x)).index_put((indices,), weights)
    return (x * factors.view(-1, *[1] * (x.dim() - 1))).to(x.dtype)


@contextlib.contextmanager
def fix_dropped_samples(original):
    """Makes `original` and any converted model drop the same samples."""
    with contextlib.ExitStack() as stack:
        for name in "depth", "skipping":
            stack.enter_context(
                mock.patch(f"regkernels.nn.{name}.apply_dropout", _drop_fixed_samples)
            )
        stack.enter_context(
            mock.patch("regkernels.nn.skipping.choose_samples", _choose_fixed_samples)
        )
        for layer in original.modules():
            if type(layer).__name__.endswith("DropPath"):
                stack.enter_context(
                    layer.register_forward_hook(
                        lambda layer, inputs, _: _drop_fixed_samples(inputs[0], layer.drop_prob)
                    )
                )
        yield


def run_model(model, *args, **kwargs):
    out = model(*args, **kwargs)
    return out if isinstance(out, torch.Tensor) else out[0]


def prepare_model(model):
    """Disables dropout, and perturbs vectors so that no zero or tiny scale hides a branch."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "drop_rate", None), float):
            module.drop_rate = 0.0
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.squeeze().dim() == 1:
                parameter.add_(torch.rand_like(parameter), alpha=0.2)
    return model


def assert_matches_original(converted, original, x, **kwargs):
    """Compares state dict keys, eval outputs to the bit, and training outputs and gradients."""
    assert list(converted.state_dict()) == list(original.state_dict())
    with torch.no_grad():
        outputs = [run_model(model.eval(), x, **kwargs) for model in (converted, original)]
    assert torch.equal(*outputs)
    grad, results = torch.randn_like(outputs[0]), []
    with fix_dropped_samples(original):
        for model in converted, original:
            torch.manual_seed(0)
            out = run_model(model.train(), x, **kwargs)
            leaves = [p for p in model.parameters() if p.requires_grad]
            grads = torch.autograd.grad(out, leaves, grad, materialize_grads=True)
            results.append((out, torch.cat([g.flatten() for g in grads])))
    # Some attention layers compute softmax in float32 for any input.
    tolerance = 1e-5 if x.dtype == torch.float64 else 1e-3
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def check_model(original, size):
    """Returns "skips samples", "layers converted" or "left alone", and the reported reasons."""
    report, x = [], torch.randn(BATCH_SIZE, 3, size, size)
    prepare_model(original)
    converted = rk.convert(copy.deepcopy(original), skip_dropped=True, report=report.append)
    reasons = {row.left_because for row in report} - {None}
    if all(row.left_because for row in report):
        return "left alone", reasons
    try:
        assert_matches_original(converted, original, x)
    except AssertionError:  # Batch norms over a few samples amplify rounding errors.
        converted.load_state_dict(original.state_dict())
        assert_matches_original(converted.double(), original.double(), x.double())
    skips = any(isinstance(module, SkippingBlock) for module in converted.modules())
    return "skips samples" if skips else "layers converted", reasons


def check_drop_path_classes():
    """Returns the outcome for each `DropPath` of transformers, without importing its file."""
    outcomes = []
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for source in re.findall(
            r"^class \w+DropPath\(.*\n(?:(?: .*)?\n)*", path.read_text(), re.M
        ):
            exec(source, {"torch": torch, "nn": torch.nn}, classes := {})
            layer = torch.nn.Sequential(classes.popitem()[1](0.5))
            outcomes.append(check_model(torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), layer), 2)[0])
    return outcomes


def main(selected_families):
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    if not selected_families:
        counts.update(("transformers' DropPath", outcome) for outcome in check_drop_path_classes())
    libraries = {
        "transformers": (SKIPPING_MODELS, create_transformers_model),
        "timm": (sorted(timm.list_modules()), create_timm_model),
    }
    for library, (families, create_model) in libraries.items():
        for family in families:
            if selected_families and not {family, library} & set(selected_families):
                continue
            torch.manual_seed(0)
            outcome = "not built"
            try:
                model, size = create_model(family)
                outcome = "wrong"
                outcome, details = check_model(model, size)
            except Exception as error:
                details = [repr(error)[:200]]
            counts[library, outcome] += 1
            print(library, family, outcome, "; ".join(sorted(details))[:200], sep=" | ", flush=True)
    print(
        *(f"{library}: {n} {outcome}" for (library, outcome), n in sorted(counts.items())), sep="\n"
    )
    return any(outcome == "wrong" for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
