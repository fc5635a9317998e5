"""Decides which reads of `self.training` return True under `mc_dropout`.

One flag often controls several things: BART's encoder reads it for dropout, and again for layer
drop. So each read, identified by its module and instruction, is decided separately. At its first
execution, the enclosing module call is replayed with the read returning False and then True. From
then on the read returns True if that only added dropout.
"""

import dataclasses
import threading
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from .call_inspection import Arguments, get_module_name, is_library_module, walk_stack
from .call_traces import CallTrace, copy_arguments
from .dropout_calls import CodeSite, DropoutCall, DropoutMode, DropoutSite, call_with_rate
from .function_patching import Function
from .module_calls import ModuleCall, ModuleTag, get_running_calls, get_tag

_FlagRead = tuple[ModuleTag, CodeSite]


class _RateOverride(DropoutMode):
    """Activates PyTorch's dropout and attention calls at the sites in `rates`."""

    def __init__(self, rates: dict[DropoutSite, float]) -> None:
        super().__init__()
        self.rates = rates

    def handle_call(
        self, func: Function, args: Sequence[object], kwargs: Arguments, dropout: DropoutCall | None
    ) -> object:
        if dropout and dropout.arguments and dropout.site in self.rates:
            return call_with_rate(func, dropout.arguments, self.rates[dropout.site])
        return func(*args, **kwargs)


class _Decision(NamedTuple):
    """The value of a read. If it is False, `rate_override` may activate some dropout regardless."""

    training: bool
    rate_override: _RateOverride | None = None


@dataclasses.dataclass
class _Replay:
    """Collects the undecided `reads` of a replay. Those in `false_reads` return False, and the
    others True. If `false_reads` is None, all return False."""

    reads: set[_FlagRead] = dataclasses.field(default_factory=set)
    false_reads: set[_FlagRead] | None = None


class _ThreadState(threading.local):
    replay: _Replay | None = None


_thread_state = _ThreadState()
# Replays save and restore the process-wide generators, so they must not overlap.
_replay_lock = threading.Lock()


def _warn_of_missed_dropout(frame: FrameType, reason: str) -> None:
    warnings.warn_explicit(
        f"mc_dropout leaves training=False here, so dropout that depends on it is off: {reason}",
        RuntimeWarning,
        frame.f_code.co_filename,
        frame.f_lineno,
    )


def _find_enclosing_call(calls: list[ModuleCall]) -> ModuleCall:
    """Returns the innermost module's outermost call: `forward` rather than its helper method."""
    index = len(calls) - 1
    while index > 0 and calls[index - 1].tag is calls[index].tag:
        index -= 1
    return calls[index]


def _trace_call(call: ModuleCall, replay: _Replay) -> CallTrace:
    _thread_state.replay = replay
    try:
        return CallTrace(call)
    finally:
        _thread_state.replay = None


def _try_trace_call(call: ModuleCall, false_reads: set[_FlagRead]) -> CallTrace | None:
    """Returns None if the call raises: training code may require other inputs, such as targets."""
    try:
        return _trace_call(call, _Replay(false_reads=false_reads))
    except Exception:
        return None


def _is_required_for_dropout(read: _FlagRead, call: ModuleCall) -> bool:
    """Tests `read` with all other reads True, for dropout that depends on several of them.

    For example, transformers' eager attention reads the flag for the rate, and again to pass it on.
    """
    baseline, trial = _try_trace_call(call, {read}), _try_trace_call(call, set())
    if baseline is None or trial is None:
        return False
    return bool(trial.find_added_dropout(baseline)) and trial.differs_only_in_dropout(baseline)


def _decide_read(read: _FlagRead, call: ModuleCall, frame: FrameType) -> _Decision:
    baseline_replay = _Replay()
    try:
        baseline = _trace_call(call, baseline_replay)
    except Exception as error:
        _warn_of_missed_dropout(frame, f"replaying the module's call raised {error!r}")
        return _Decision(False)
    if read not in baseline_replay.reads:
        _warn_of_missed_dropout(frame, "replaying the module's call did not reach this line")
        return _Decision(False)
    other_reads = baseline_replay.reads - {read}
    if (trial := _try_trace_call(call, other_reads)) is None:
        return _Decision(False)
    added_calls = trial.find_added_dropout(baseline)
    is_dropout_only = trial.differs_only_in_dropout(baseline)
    if is_dropout_only and not added_calls:
        return _Decision(bool(other_reads) and _is_required_for_dropout(read, call))
    if is_dropout_only:
        return _Decision(True)
    # The read also controls something else. Calls that eval makes too can be activated alone.
    rates = {
        site: dropout.rate
        for site, dropout in added_calls.items()
        if site in baseline.dropout_calls and dropout.arguments is not None and dropout.rate
    }
    # Dropout in a submodule, or behind other outputs, belongs to an auxiliary head.
    has_missed_call = any(site.tag is call.tag for site in added_calls.keys() - rates.keys())
    if has_missed_call and trial.has_same_output_structure(baseline):
        _warn_of_missed_dropout(frame, "the same condition also controls other operations")
    return _Decision(False, _RateOverride(rates) if rates else None)


def is_replaying() -> bool:
    return _thread_state.replay is not None


class FlagSelector:
    """The decisions of one `mc_dropout` block."""

    def __init__(self) -> None:
        self._decisions: dict[_FlagRead, _Decision] = {}
        self._called_methods: set[tuple[ModuleTag, Function]] = set()

    def save_arguments(self, call: ModuleCall) -> None:
        """Copies the arguments of a method's first call, before the method can modify them."""
        if (call.tag, call.method) not in self._called_methods:
            self._called_methods.add((call.tag, call.method))
            if not is_library_module(call.method.__module__):
                call.args, call.kwargs = copy_arguments(call)

    def read_flag(self, tag: ModuleTag, frame: FrameType) -> bool:
        """Returns the value of `training` for the instruction that `frame` is executing."""
        # Drop layers are already in training mode. The libraries' other layers must remain in eval.
        if is_library_module(get_module_name(frame)):
            return False
        read, calls = (tag, (frame.f_code, frame.f_lasti)), get_running_calls()
        if (replay := _thread_state.replay) is not None:
            if read in self._decisions:
                return self._decisions[read].training
            replay.reads.add(read)
            return replay.false_reads is not None and read not in replay.false_reads
        if not calls:
            if any(get_tag(caller.f_locals.get("self")) for caller in walk_stack()):
                _warn_of_missed_dropout(frame, "call the module through its forward method")
            return False
        call = _find_enclosing_call(calls)
        if read not in self._decisions:
            with _replay_lock:
                if read not in self._decisions:  # Another thread may have decided it meanwhile.
                    self._decisions[read] = _decide_read(read, call, frame)
        training, rate_override = self._decisions[read]
        if rate_override:
            call.enter_mode(rate_override)
        return training
