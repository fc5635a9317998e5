"""RNG keys. Every random value that an op uses is a function of its key and an index."""

import functools
import threading

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._signature import read_key_words, reserve_offset
from .._torch_compat.compiler import (
    get_recomputing_op_name,
    hoist_out_of_cond,
    mark_last_randint_must_save,
)
from .._torch_compat.modes import is_capturing_graph, is_intercepted, is_recomputing_forward
from .._utils.call_recorder import record_call
from .._utils.checks import check_integer, check_shape_and_device
from .._utils.types import Key, KeyWords
from .operator import register_composite_op, should_trace_reference

Device = torch.device | str | int | None

_WORD_BOUND = 2**63 - 1
_CPU = torch.device("cpu")
# XORed with a CUDA generator's seed, so that the stream differs from PyTorch's and new_key(seed)'s.
_SEED_SALT = 0x5EED_7265_676B_726E
_OFFSETS_PER_KEY = 4  # One Philox counter. CUDA generators require a multiple of 4.
# Calling KeyWords runs a Python constructor, which takes three times as long.
_make_key_words = functools.partial(tuple.__new__, KeyWords)


@register_composite_op("fresh_key", "(Tensor like) -> Tensor")
def _generate_saved_key(like: Tensor) -> Tensor:
    """Generates a key that the compiler saves for backward. Regenerating it would be incorrect:
    another thread may use the generator, and an outer checkpoint cannot restore its state."""
    if op := get_recomputing_op_name():
        raise RuntimeError(
            f"the backward of {op} runs its body again, where an op would generate a different"
            " mask; create keys outside the body with rk.new_key(), and pass each as key="
        )
    # Inductor rewrites the other overloads to share one seed, which it regenerates in backward.
    key = torch.ops.aten.randint.generator(_WORD_BOUND, [2], generator=None, device=like.device)
    mark_last_randint_must_save()
    return key


def _generate_key_tensor(device: Device) -> Tensor:
    if is_dynamo_compiling() and not should_trace_reference():
        return hoist_out_of_cond(_generate_saved_key(torch.empty(0, device=device)))
    return torch.randint(_WORD_BOUND, (2,), device=device)


def _reserve_offset_with_alias(generator: torch.Generator) -> tuple[int, int]:
    """Returns the seed and a reserved offset, on releases without `Generator.philox_state`."""
    # set_offset makes cuDNN reinitialize its RNN dropout state, but only through a flag on the
    # object that it is called on. An alias shares the seed and offset, and has its own flag. It is
    # not cached, because graphsafe_set_state can replace the generator's state.
    alias = generator.graphsafe_get_state()
    # An op that has already released the GIL can advance the offset between the read and the write:
    # the generator's mutex is not accessible from Python.
    return alias.initial_seed(), reserve_offset(alias, _OFFSETS_PER_KEY)


def reserve_key_words(generator: torch.Generator, device: torch.device) -> KeyWords:
    """Derives a key from a CUDA generator's seed and offset, and advances the offset, with no
    kernel launch. Must not be called during CUDA graph capture."""
    if hasattr(generator, "philox_state"):
        seeds, offsets, _ = generator.philox_state(_OFFSETS_PER_KEY)
        # Both are CPU tensors that contain the bits of a uint64 as an int64.
        seed, offset = int(seeds) % 2**64, int(offsets) % 2**64
    else:
        seed, offset = _reserve_offset_with_alias(generator)
    return _make_key_words(
        ((seed ^ _SEED_SALT ^ 2**63) - 2**63, offset // _OFFSETS_PER_KEY, device)
    )


class _KeyBuffer(threading.local):
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.words = torch.empty(2, dtype=torch.int64, device=_CPU)


_key_buffer = _KeyBuffer()


def _sample_cpu_key() -> KeyWords:
    """Samples the same values as `_generate_key_tensor`, in half the time."""
    return read_key_words(_key_buffer.words.random_(_WORD_BOUND), KeyWords, _CPU)


def _generate_key(device: torch.device) -> Key:
    """Generates a key: a tensor if a graph is being captured, and host integers otherwise."""
    if is_dynamo_compiling():
        return _generate_key_tensor(device)
    has_active_mode = is_intercepted()
    if has_active_mode and is_capturing_graph():
        return _generate_key_tensor(device)
    if device == _CPU:
        if not has_active_mode:
            return record_call(_sample_cpu_key)
        seed, sequence = _generate_key_tensor(device).tolist()
        return KeyWords(seed, sequence, device)
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        generator = torch.cuda.default_generators[device.index]
        return record_call(functools.partial(reserve_key_words, generator, device))
    return _generate_key_tensor(device)


def _check_generator(generator: object) -> None:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {generator!r}")
    default_generators = torch.default_generator, *torch.cuda.default_generators
    if is_recomputing_forward() and generator not in default_generators:
        raise RuntimeError(
            "generator must be None or a default generator inside a checkpointed function:"
            " checkpointing does not restore its state, so backward would use a different mask;"
            " call new_key outside the function, and pass the key in"
        )


def new_key(
    seed: int | None = None, *, device: Device = None, generator: torch.Generator | None = None
) -> Tensor:
    """Returns an int64[2] tensor that determines an op's random values on every backend and device.

    A `seed` always gives the same key. Otherwise the key is sampled from `generator`, or from the
    device's default generator. A non-default `generator` raises an error under checkpointing, which
    cannot restore it, and under `torch.compile`: create such a key outside them and pass it in.

    >>> key, x = rk.new_key(7), torch.ones(100)
    >>> torch.equal(rk.dropout(x, key=key), rk.dropout(x, key=key))
    True
    """
    if generator is not None:
        _check_generator(generator)
        if seed is not None:
            raise ValueError(f"seed must be None when a generator is given, got {seed}")
        key = torch.randint(_WORD_BOUND, (2,), device=generator.device, generator=generator)
        return key.to(device)
    if seed is None:
        return _generate_key_tensor(device)
    seed = check_integer("seed", seed, -(2**63), 2**64 - 1)
    key = torch.zeros(2, dtype=torch.int64, device=device)
    key[:1].fill_(seed - 2**64 if seed >= 2**63 else seed)  # A host-to-device copy would block.
    return key


def resolve_key(key: Key | None, device: torch.device) -> Key:
    """Validates and returns `key`, or generates a new key if it is None."""
    if key is None:
        return _generate_key(device)
    if isinstance(key, KeyWords):
        return key
    check_shape_and_device("key", key, (2,), device, (torch.int64,))
    return key.contiguous()


def resolve_key_on_device(key: Tensor | None, device: Device, is_random: bool) -> Key:
    """Like `resolve_key`, for an op with no input tensor. Unless `is_random`, the result does
    not depend on the key, and the generator is not advanced."""
    if key is None and not is_random:
        return new_key(0, device=device)
    if device is None and isinstance(key, Tensor):
        device = key.device
    return resolve_key(key, torch.empty(0, device=device).device)
