"""Loads pickles from earlier releases, whose classes and functions have since moved or changed.

A location is "module" or "module:name", relative to the `regkernels` package.
"""

import functools
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from .nn.resnet import BlockProxy
from .nn.schedule import RateBinding, get_layer_rate_name
from .nn.scheduled_rate import ScheduledRate, ScheduleFactor, get_scheduled_rates, schedule_rate

State = dict[str, Any]
# Either {old attribute name: new attribute name}, or a function (instance, state) -> new state.
StateMigration = Mapping[str, str] | Callable[[Any, State], State]

_PUBLIC_PACKAGES = "", "augment", "compat", "nn", "reference"

# The location in a released pickle -> the current location. A row for one name takes precedence
# over the row for its module. A module that still defines or imports the name needs no row.
MOVED_NAMES = {
    "adopt.blocks:TimmConvNeXt": "integrations.timm:SkippingConvNeXtBlock",
    "adopt.blocks:TimmSwin": "integrations.blocks:RewrittenBlock",
    "adopt.blocks:TimmViT": "integrations.blocks:RewrittenBlock",
    "adopt.blocks:VisionConvNeXt": "integrations.torchvision:SkippingCNBlock",
    "adopt.blocks:VisionSwin": "integrations.blocks:RewrittenBlock",
    "adopt.blocks:VisionSwinV2": "integrations.blocks:RewrittenBlock",
    "adopt.classes:Conversion": "nn",
    "adopt.classes:_unpickle": "_patching.overrides:_create_instance",
    "adopt.convert": "",
    "adopt.enable": "",
    "adopt.explain": "",
    "adopt.explanation": "integrations.explanation",
    "adopt.monte_carlo": "",
    "adopt.peft": "integrations.peft",
    "adopt.resnet:_forward": "_pickle_compat:_run_block_with_dropblock",
    "adopt.resnet:_name_the_block": "_pickle_compat:_pass_block_as_keyword",
    "adopt.resnet:_then_dropblock": "_pickle_compat:_apply_dropblock_child",
    "adopt.resnet:add_dropblock": "nn",
    "adopt.timm_dropblock": "integrations.timm_dropblock",
    "augment.colours": "augment",
    "augment.finishing": "augment",
    "core.keys": "",
    "nn.chain": "nn",
    "nn.convert:Conversion": "nn",
    "nn.convert:_unpickle": "_patching.overrides:_create_instance",
    "nn.convert:convert": "",
    "nn.cutout:RandomErasing": "nn",
    "nn.fused": "nn",
    "nn.fx:forward_as": "nn.fx:call_class_forward",
    "nn.loss": "nn",
    "nn.mixup:CutMix": "nn",
    "nn.monte_carlo": "",
    "nn.resnet:_then_dropblock": "_pickle_compat:_apply_dropblock_child",
    "nn.schedule:_Dial": "_pickle_compat:_RemovedRateHook",
    "ops.chain": "",
    "ops.keys": "",
    "ops.mixup:mix_targets": "",
    "ops.penalty:Regularizer": "ops.regularize",
    "ops.penalty:gradient_noise_": "",
    "ops.penalty:regularize": "",
    "reference.augment": "reference",
    "reference.noise:rate_dropout": "reference",
    "reference.recipes": "reference.transform_params",
}


def _apply_dropblock_child(norm: Module, inputs: object, output: Tensor) -> Tensor:
    """The forward hook that 0.1.0's `add_dropblock` registered on each batch norm."""
    return norm.get_submodule("dropblock")(output)


def _run_block_with_dropblock(x: Tensor, block: Module) -> Tensor:
    """The function that 0.2.0's `add_dropblock` stored as each block's `forward` attribute."""
    return type(block).forward(BlockProxy(block), x)


def _pass_block_as_keyword(block: Module, args: object, kwargs: State) -> tuple[object, State]:
    """The forward pre-hook that 0.2.0 registered with `_run_block_with_dropblock`."""
    return args, {**kwargs, "block": block}


class _RemovedRateHook:
    """Replaces 0.2.0's pre-hook on a scheduled layer until `_migrate_scheduled_layer` drops it."""


def _migrate_scheduled_layer(layer: Module, state: State) -> State:
    """A scheduled rate was a float32 buffer in 0.1.0, and a tensor attribute in 0.2.0."""
    if "target_p" not in state:
        return state
    state = dict(state)
    name, target = "drop_prob" if "drop_prob" in state else "p", state.pop("target_p")
    stored_rate = state.pop(name) if name in state else state["_buffers"].pop(name)
    state["_non_persistent_buffers_set"].discard(name)
    hooks = state["_forward_pre_hooks"]
    for hook_id in [key for key, hook in hooks.items() if isinstance(hook, _RemovedRateHook)]:
        del hooks[hook_id]
    rate = float(f"{float(stored_rate):.7g}")  # undoes the rounding to float32
    schedule_rate(layer, name, ScheduledRate(target, ScheduleFactor(target and rate / target)))
    return state


def _migrate_scheduler(scheduler: Any, state: State) -> State:
    """Versions 0.1.0 and 0.2.0 stored only the layers, their targets and the step count."""
    if "_bindings" in state:
        return state
    state = {"schedule": "linear", **state, "_models": state["layers"], "_optimizer": None}
    state.pop("_dials", None)
    vars(scheduler).update(state)
    factor = ScheduleFactor(scheduler._compute_factor(state["last_step"], state["targets"]))
    names = [(layer, get_layer_rate_name(layer) or "") for layer in state["layers"]]
    bindings = [RateBinding(layer, name, get_scheduled_rates(layer)[name]) for layer, name in names]
    return state | {"_factor": factor, "_bindings": bindings}


def _migrate_batch_augment_state(state: State) -> State:
    """Version 0.1.0 stored each stage's parameter tuple instead of the constructor's arguments."""
    if "moving" not in state:
        return state
    state = dict(state)
    padding, flip, quarter_turns = state.pop("moving") or (0, 0.0, False)
    mixup_alpha, cutmix_alpha, mix_prob, switch_prob = state.pop("mixing") or (0.0, 0.0, 1.0, 0.5)
    defaults = 0.0, 0.02, 1 / 3, math.log(0.3), math.log(3.3)
    erase_prob, min_scale, max_scale, *log_ratios = state.pop("erasing") or defaults
    changes = {
        "padding": int(padding),
        "flip": flip,
        "quarter_turns": bool(quarter_turns),
        "cutout": state.pop("sides") or None,
        "holes": state["holes"] or 1,
        "erase_prob": erase_prob,
        "erase_scale": (min_scale, max_scale),
        "erase_ratio": tuple(map(math.exp, log_ratios)),
        "fill": state["fill"] or "normal",
        "mixup_alpha": mixup_alpha if switch_prob < 1 else 0.0,
        "cutmix_alpha": cutmix_alpha if switch_prob > 0 else 0.0,
        "mix_prob": mix_prob,
        "switch_prob": switch_prob,
    }
    return state | changes


# The current location of a class -> the migration of its (and its subclasses') pickled attributes.
# A migration also receives current states, and must return those unchanged.
STATE_MIGRATIONS: dict[str, StateMigration] = {
    "augment:Compose": lambda _, state: {"_unfused": (), "paired_fill": None} | state,
    "nn:BatchAugment": lambda _, state: _migrate_batch_augment_state(state),
    "nn:RateScheduler": _migrate_scheduler,
    "nn.base:DropLayer": _migrate_scheduled_layer,
}


def _get_full_name(module_name: str) -> str:
    return f"{__package__}.{module_name}".rstrip(".")


def _resolve_location(location: str, default_name: str = "") -> Any:
    module_name, _, name = location.partition(":")
    return getattr(importlib.import_module(_get_full_name(module_name)), name or default_name)


def _resolve_moved_name(module_name: str, name: str) -> object:
    """Implements `__getattr__` for a module that appears in `MOVED_NAMES`."""
    location = MOVED_NAMES.get(f"{module_name}:{name}", MOVED_NAMES.get(module_name))
    if location is None or name.startswith("__"):
        raise AttributeError(f"module {_get_full_name(module_name)!r} has no attribute {name!r}")
    return _resolve_location(location, name)


def _import_or_create_module(full_name: str) -> ModuleType:
    """Imports the module, or registers an empty one (and its parents) if it no longer exists."""
    if full_name not in sys.modules:
        parent = _import_or_create_module(full_name.rpartition(".")[0])
        if hasattr(parent, "__path__") and importlib.util.find_spec(full_name):
            return importlib.import_module(full_name)
        sys.modules[full_name] = ModuleType(full_name)
    return sys.modules[full_name]


def _add_state_migration(cls: Any, migration: StateMigration) -> None:
    original_setstate = getattr(cls, "__setstate__", None)

    def migrate_state(instance: object, state: State) -> State:
        if callable(migration):
            return migration(instance, state)
        return {migration.get(name, name): value for name, value in state.items()}

    def set_state(self: object, state: State | tuple[State | None, State]) -> None:
        if isinstance(state, tuple):  # an instance with __slots__ stores (__dict__, slot values)
            state = (state[0] or {}) | state[1]
        if original_setstate is not None:
            original_setstate(self, migrate_state(self, state))
            return
        for name, value in migrate_state(self, state).items():
            object.__setattr__(self, name, value)

    cls.__setstate__ = set_state


def install_migrations() -> None:
    """Makes old pickles loadable, and new pickles name public objects by their public package."""
    for package_name in _PUBLIC_PACKAGES:
        package = sys.modules[_get_full_name(package_name)]
        for name in package.__all__:
            if callable(value := getattr(package, name)):
                value.__module__ = package.__name__
    for module_name in {location.partition(":")[0] for location in MOVED_NAMES}:
        module = _import_or_create_module(_get_full_name(module_name))
        vars(module)["__getattr__"] = functools.partial(_resolve_moved_name, module_name)
    for location, migration in STATE_MIGRATIONS.items():
        _add_state_migration(_resolve_location(location), migration)
