"""Schedules for drop rates."""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple, TypedDict

import torch
from torch.nn import Module
from torch.optim import Optimizer

from .._utils.checks import check_choice, check_fraction, check_integer
from .._utils.optimizers import should_skip_step_hook, unwrap_optimizer
from .base import DropLayer
from .scheduled_rate import ScheduledRate, ScheduleFactor, get_scheduled_rates, schedule_rate

Schedule = str | Callable[[int], float]

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: min(progress, 1.0),
    "curriculum": lambda progress: -math.expm1(-10 * progress),
}
_STEP_COUNT_KEY = "regkernels_steps"  # stored in the optimizer's first parameter group

# The float attributes that modules pass to F.dropout or to attention, such as `dropout`,
# `attention_dropout` and `attn_pdrop`. LayerDrop's probability is not one of them.
_FUNCTIONAL_RATE_NAME = re.compile(
    r"(?!layer_?drop)([a-z]\w*_)?(dropout|pdrop)(_(p|prob|rate|ratio))?|attn_drop"
)


class ScheduleState(TypedDict):
    steps: int
    last_step: int
    targets: list[float]


class RateBinding(NamedTuple):
    """An attribute that a scheduler controls."""

    module: Module
    name: str
    rate: ScheduledRate


def get_layer_rate_name(layer: Module) -> str | None:
    """Returns the name of a `DropLayer`'s rate attribute, or None if it has no fixed rate."""
    if not isinstance(layer, DropLayer):
        return None
    names = {*vars(layer), *get_scheduled_rates(layer)}
    return next((name for name in ("drop_prob", "p") if name in names), None)


def _get_functional_rate_names(module: Module) -> list[str]:
    if isinstance(module, DropLayer):
        return []
    return list(get_scheduled_rates(module)) + [
        name
        for name, value in vars(module).items()
        if isinstance(value, float) and 0 < value <= 1 and _FUNCTIONAL_RATE_NAME.fullmatch(name)
    ]


def _get_target_rate(module: Module, name: str) -> float:
    scheduled = get_scheduled_rates(module).get(name)
    return float(getattr(module, name)) if scheduled is None else scheduled.target


class RateScheduler:
    """Raises drop rates from 0 toward their targets, which are the rates that the model has now.

    `layers` is a model, or several models or layers. The scheduler controls their `rk.nn` and
    converted layers, and the float attributes with names such as `dropout` or `attention_dropout`
    that attention and other modules pass to PyTorch's functions. At step t a rate is its target
    times `min(t / steps, 1)` for "linear", `1 - exp(-10 t / steps)` for "curriculum" (Morerio et
    al. 2017), or `schedule(t)` for a callable. `get_last_p()` returns the rates of the layers.

    With an `optimizer`, the schedule advances after each optimizer step and stores its step count
    in the optimizer's state dict, so a resumed run continues at the same rate. Otherwise call
    `step()`, and save `state_dict()`.

    A scheduled attribute still reads as a float. Compiled code follows the schedule without a
    recompilation for each value, and so does a CUDA graph that is captured after the scheduler is
    created. Assigning to an attribute removes it from the schedule, and `remove()` restores all
    targets. A deep copy of the model alone follows the same scheduler, as an `AveragedModel`
    should; a copy that includes the scheduler is independent.

    >>> layer = rk.nn.DropPath(0.5)
    >>> scheduler = rk.nn.RateScheduler(layer, steps=4)
    >>> scheduler.step()
    >>> scheduler.get_last_p(), layer.drop_prob
    ([0.125], 0.125)
    """

    _layer_description: ClassVar[str] = "dropout"

    def __init__(
        self,
        layers: Module | Iterable[Module],
        steps: int | None = None,
        schedule: Schedule = "linear",
        *,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.steps = check_integer("steps", 1 if callable(schedule) else steps, 1)
        self.schedule = schedule
        if not callable(schedule):
            check_choice("schedule", schedule, tuple(_SCHEDULES))
        self._optimizer = None if optimizer is None else unwrap_optimizer(optimizer)
        self._models = [layers] if isinstance(layers, Module) else list(layers)
        attributes = self._find_attributes(is_list=not isinstance(layers, Module))
        self.layers = [module for module, _ in attributes if isinstance(module, DropLayer)]
        targets = [_get_target_rate(module, name) for module, name in attributes]
        self.targets = targets[: len(self.layers)]
        self.last_step = 0
        if self._optimizer is not None:
            self.last_step = self._optimizer.param_groups[0].get(_STEP_COUNT_KEY, 0)
        # An invalid schedule raises here, before any module is changed.
        self._factor = ScheduleFactor(self._compute_factor(self.last_step, targets))
        self._bindings = [
            RateBinding(module, name, ScheduledRate(target, self._factor))
            for (module, name), target in zip(attributes, targets, strict=True)
        ]
        for binding in self._bindings:
            schedule_rate(*binding)
        self._update_device()
        self._register_optimizer_hooks()

    def _get_rate_names(self, module: Module) -> list[str]:
        name = get_layer_rate_name(module)
        return _get_functional_rate_names(module) if name is None else [name]

    def _find_attributes(self, is_list: bool) -> list[tuple[Module, str]]:
        """Returns each (module, attribute name) to schedule, those of `DropLayer`s first."""
        attributes: list[tuple[Module, str]] = []
        if not self._models:
            raise ValueError("layers must be a module or a non-empty iterable, got an empty one")
        for model in self._models:
            modules = list(model.modules()) if isinstance(model, Module) else []
            if is_list and modules and (name := get_layer_rate_name(modules[0])):
                attributes.append((modules[0], name))
                continue
            found = [(module, name) for module in modules for name in self._get_rate_names(module)]
            has_layers = any(isinstance(module, DropLayer) for module, _ in found)
            has_dropout = any(isinstance(module, torch.nn.Dropout) for module in modules)
            if not found or (has_dropout and not has_layers):
                raise ValueError(
                    f"layers must be {self._layer_description} layers of rk.nn or models that"
                    f" contain some, got {type(model).__name__}; call rk.convert(model) first"
                )
            attributes += found
        return sorted(dict.fromkeys(attributes), key=lambda row: not isinstance(row[0], DropLayer))

    def _register_optimizer_hooks(self) -> None:
        self._hook_handles = []
        if self._optimizer is not None:
            self._hook_handles = [
                self._optimizer.register_step_post_hook(self._advance_with_optimizer),
                self._optimizer.register_load_state_dict_post_hook(self._resume_from_optimizer),
            ]

    def _advance_with_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if not should_skip_step_hook(optimizer):
            self.step()
            optimizer.param_groups[0][_STEP_COUNT_KEY] = self.last_step

    def _resume_from_optimizer(self, optimizer: Optimizer) -> None:
        self._set_step(optimizer.param_groups[0].get(_STEP_COUNT_KEY, self.last_step))

    def _compute_factor(self, step: int, targets: Iterable[float]) -> float:
        if callable(self.schedule):
            factor = float(self.schedule(step))
        else:
            factor = _SCHEDULES[self.schedule](step / self.steps)
        check_fraction("a scheduled rate", max(targets, default=0.0) * factor)
        return factor

    def _update_device(self) -> None:
        parameters = itertools.chain(
            *(model.parameters() for model in self._models),
            self._optimizer.param_groups[0]["params"] if self._optimizer else (),
        )
        if (parameter := next(parameters, None)) is not None:
            self._factor.set_device(parameter.device)

    def _set_step(self, step: int) -> None:
        for binding, target in zip(self._bindings, self.targets, strict=False):  # the layers only
            binding.rate.target = target
        factor = self._compute_factor(step, (binding.rate.target for binding in self._bindings))
        self.last_step = step
        if factor != self._factor.value:
            self._factor.set_value(factor)
        self._update_device()

    def get_last_p(self) -> list[float]:
        return [target * self._factor.value for target in self.targets]

    def step(self) -> None:
        self._set_step(self.last_step + 1)

    def remove(self) -> None:
        """Restores each rate to its target, and removes the hooks on the optimizer."""
        for handle in self._hook_handles:
            handle.remove()
        for module, name, rate in self._bindings:
            if get_scheduled_rates(module).get(name) is rate:
                setattr(module, name, rate.target)
        self._factor.set_value(1.0)  # for copies of the model and captured graphs
        self._factor = ScheduleFactor(1.0)
        self._bindings, self._hook_handles, self._optimizer = [], [], None

    def state_dict(self) -> ScheduleState:
        return {"steps": self.steps, "last_step": self.last_step, "targets": list(self.targets)}

    def load_state_dict(self, state: ScheduleState) -> None:
        steps, last_step, targets = state["steps"], state["last_step"], list(state["targets"])
        if len(targets) != len(self.layers):
            raise ValueError(
                f"state['targets'] must have one rate for each of {len(self.layers)} layers,"
                f" got {len(targets)}"
            )
        self.steps, self.targets = steps, targets
        self._set_step(last_step)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_hook_handles": []}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Gives the copied modules a factor of their own, and hooks the copied optimizer."""
        vars(self).update(state)
        self._factor = ScheduleFactor(self._factor.value, self._factor.tensor.device)
        for binding in self._bindings:
            binding.rate.factor = self._factor
        self._register_optimizer_hooks()


class DropBlockScheduler(RateScheduler):
    """`RateScheduler`'s linear ramp on a model's DropBlock layers, or on a list of any layers."""

    _layer_description = "DropBlock"

    def __init__(
        self, layers: Module | Iterable[Module], steps: int, *, optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(layers, steps, optimizer=optimizer)

    def _get_rate_names(self, module: Module) -> list[str]:
        name = get_layer_rate_name(module)
        return [name] if name and hasattr(module, "block_size") else []
