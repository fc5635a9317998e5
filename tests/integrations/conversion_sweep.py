"""Converts every transformers architecture that builds from a small config, and prints the counts.

    python -m tests.integrations.conversion_sweep [model_type ...]

A model with a fused block is compared with the unconverted model: its state dict, its eval output
to the bit, and its training output and gradients with the same masks. Exits with 1 if one is wrong.
"""

import collections
import contextlib
import copy
import inspect
import itertools
import re
import signal
import sys
import warnings

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import regkernels as rk
from regkernels._patching.overrides import MethodOverrides, get_patches
from regkernels._torch_compat.tensors import tree_flatten
from regkernels.integrations import functional_wrappers

from .fusion_checks import assert_same_step, count_fusions, run_step
from .seeding import call_seeded

TIMEOUT_SECONDS = 10  # of CPU time, for each architecture
MAX_PARAMETER_COUNT = 10_000_000
# The first pattern that matches the name of an integer attribute gives its maximum value. The
# first three always apply, and the widths only if the model still runs.
SIZE_LIMITS = {
    r".*(num|n)_.*layers?|(en|de)coder_layers|depth": 2,
    r".*vocab_size": 128,
    r".*_token_(id|index)": 127,
    r".*(num|n)_.*heads?|.*_attention_heads": 2,
    r".*(intermediate_size|ffn_dim|_ff|d_inner|hidden_dim|feedforward)": 32,
    r".*(hidden_size|embed_dim|embedding_size|d_model)|n_embd|dim|.*proj(ection)?_dim": 32,
    r"head_dim|d_kv|d_head": 16,
    r".*(num|n)_.*experts": 8,
}


class MismatchError(Exception):
    """A converted model raised an exception, or differs from the unconverted one."""


class CpuTimeout(BaseException):
    """Not an `Exception`, so that code that handles those does not suppress it."""


@contextlib.contextmanager
def limit_cpu_time():
    def raise_timeout(*_):
        raise CpuTimeout

    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def shrink_config(config, keeps_widths):
    """Reduces the sizes in `config`, enables dropout, and disables dropping of whole layers."""
    limits = list(SIZE_LIMITS.items())[: 3 if keeps_widths else None]
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            shrink_config(value, keeps_widths)
        elif type(value) in (int, float) and re.search("layerdrop|drop_?path", name):
            vars(config)[name] = 0.0
        elif type(value) in (int, float) and re.search("dropout|pdrop", name) and value < 1:
            vars(config)[name] = 0.1
        elif type(value) is int:
            limit = next((n for pattern, n in limits if re.fullmatch(pattern, name)), value)
            vars(config)[name] = min(value, limit)
    return config


def find_fused_names(model):
    """Returns the name of one fused module of each class."""
    names = {
        type(module): name
        for name, module in model.named_modules()
        if any(isinstance(patch, MethodOverrides) for patch in get_patches(module))
    }
    return list(names.values())


def find_config_value(config, names, default):
    for part in (getattr(config, "vision_config", None), config):
        for name in names:
            if (value := getattr(part, name, None)) is not None:
                return value
    return default


def create_inputs(model):
    """Yields guesses of the model's keyword arguments."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    tokens = torch.arange(3, 35).view(2, 16)
    size = find_config_value(config, ["image_size"], 64)
    image_shape = (size, size) if isinstance(size, int) else tuple(size)
    channels = find_config_value(config, ["num_channels"], 3)
    bins = find_config_value(
        config, ["num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"], 80
    )
    frame_count = find_config_value(config, ["num_frames"], 2)
    audio_length = 2 * find_config_value(config, ["max_source_positions"], 32)
    options = {
        "input_ids": [tokens],
        "pixel_values": [(1, channels, *image_shape), (1, frame_count, channels, *image_shape)],
        "input_values": [(2, 4000), (2, 1, 4000)],
        "input_features": [(2, 64, bins), (1, bins, audio_length)],
        "decoder_input_ids": [tokens],
    }
    names = [name for name in options if name in parameters]
    subsets = [names, *([name] for name in names), names[1:]]
    for subset in dict.fromkeys(map(tuple, subsets)):
        for index in range(max((len(options[name]) for name in subset), default=0)):
            values = {name: options[name][index % len(options[name])] for name in subset}
            inputs = {k: v if torch.is_tensor(v) else torch.randn(v) for k, v in values.items()}
            batch_size = min(map(len, inputs.values()))
            yield {name: value[:batch_size] for name, value in inputs.items()}


def create_block_inputs(block):
    """Yields guesses of a block's required arguments: hidden states, or None for a mask."""
    parameters = inspect.signature(block.forward).parameters.values()
    names = [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    weights = [weight for weight in block.parameters() if weight.ndim == 2]
    widths = list(dict.fromkeys(size for weight in weights[:2] for size in reversed(weight.shape)))
    for first_width, width in itertools.product(widths, repeat=2):
        hidden_states = torch.randn(2, 16, first_width)
        others = {name: None if "mask" in name else torch.randn(2, 16, width) for name in names[1:]}
        yield dict.fromkeys(names[:1], hidden_states) | others


def create_output_function(inputs):
    def compute_output(model):
        transformers.set_seed(1)  # Audio models mask time steps with NumPy's generator.
        leaves, _ = tree_flatten(model(**copy.deepcopy(inputs)))
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point()]
        return torch.cat([tensor.flatten().nan_to_num(0, 0, 0) for tensor in tensors])

    return compute_output


def find_output_function(model, guesses):
    """Returns a function that runs the unconverted `model` reproducibly, or None."""
    for inputs in guesses:
        compute_output = create_output_function(inputs)
        with contextlib.suppress(Exception):
            output, _ = run_step(model, compute_output)
            if torch.equal(output, call_seeded(compute_output, model)):
                return compute_output
    return None


def compare_models(model, guesses):
    """Returns False if no input in `guesses` runs. Raises `MismatchError` for a difference."""
    if (compute_output := find_output_function(model.train(), guesses)) is None:
        return False
    try:
        converted = rk.convert(copy.deepcopy(model))
        assert list(converted.state_dict()) == list(model.state_dict())
        with torch.no_grad():
            assert torch.equal(compute_output(converted.eval()), compute_output(model.eval()))
        assert_same_step(converted.train(), model.train(), compute_output, tolerance=1e-3)
    except Exception as error:
        raise MismatchError(f"{type(model).__name__}: {error!r}") from error
    return True


def is_small(module):
    return sum(parameter.numel() for parameter in module.parameters()) <= MAX_PARAMETER_COUNT


def compare_block(meta_block):
    if not is_small(meta_block):
        return False
    block = copy.deepcopy(meta_block).to_empty(device="cpu")
    for tensor in (*block.parameters(), *block.buffers()):
        tensor.data.normal_(std=0.1) if tensor.is_floating_point() else tensor.data.zero_()
    for module in block.modules():
        if hasattr(module, "running_var"):
            module.reset_running_stats()
    return compare_models(block, create_block_inputs(block))


def check_architecture(model_type):
    """Returns the outcome. If no inputs for the whole model are found, its blocks are compared."""
    outcome, blocks = "not built", []
    for keeps_widths in False, True:
        try:
            config = shrink_config(transformers.AutoConfig.for_model(model_type), keeps_widths)
            with torch.device("meta"):
                meta_model = transformers.AutoModel.from_config(copy.deepcopy(config))
        except Exception:
            continue
        if not (names := find_fused_names(rk.convert(meta_model))):
            return "left alone"
        outcome = "converted, not run"
        blocks = blocks or list(map(rk.revert(meta_model).get_submodule, names))
        if is_small(meta_model):
            try:
                model = transformers.AutoModel.from_config(config)
            except Exception:
                continue
            if compare_models(model, create_inputs(model)):
                return "converted, model equal"
    if any(results := list(map(compare_block, blocks))):
        return f"converted, {'all' if all(results) else 'some'} blocks equal"
    return outcome


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    monkeypatch, counts = pytest.MonkeyPatch(), collections.Counter()
    monkeypatch.setattr(functional_wrappers, "MIN_MASK_SIZE", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    fusions = count_fusions(monkeypatch)
    rk.enable()
    for model_type in sys.argv[1:] or MODEL_MAPPING_NAMES:
        fusions.clear()
        try:
            with limit_cpu_time():
                outcome, description = check_architecture(model_type), dict(fusions)
        except CpuTimeout:
            outcome, description = "timeout", ""
        except Exception as error:
            outcome, description = "wrong", repr(error)
        counts[outcome] += 1
        print(f"{model_type}: {outcome} {description}"[:200], flush=True)
    print(*(f"{outcome}: {counts[outcome]}" for outcome in sorted({"wrong", *counts})), sep="\n")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
