"""Keys that are reserved from a CUDA generator's seed and offset."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import regkernels as rk
from regkernels._dispatch.keys import reserve_key_words

from ..support.tensors import parametrize

DEVICE = torch.device("cuda", 0)
SEEDS = 0, 7, 2**63, 2**64 - 1

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def make_fake_generator(api, seed, offset):
    """Neither variant has its own `set_offset`, which would reset cuDNN's RNN dropout state."""
    state = SimpleNamespace(offset=offset)

    def philox_state(increment):
        words = [seed, state.offset, 0]
        state.offset += increment
        return torch.tensor(words, dtype=torch.uint64).view(torch.int64).split(1)

    def graphsafe_get_state():
        return SimpleNamespace(
            initial_seed=lambda: seed,
            get_offset=lambda: state.offset,
            set_offset=lambda offset: setattr(state, "offset", offset),
        )

    method = philox_state if api == "philox_state" else graphsafe_get_state
    return SimpleNamespace(**{api: method})


def reserve_keys(generator, count=3):
    return [reserve_key_words(generator, DEVICE)[:2] for _ in range(count)]


def get_expected_keys(seed, offset, count=3):
    """Version 0.2.0's formula: a saved generator state must keep giving the same masks."""
    word = seed ^ 0x5EED_7265_676B_726E
    return [(word - 2**64 * (word >= 2**63), offset // 4 + index) for index in range(count)]


@parametrize("api", ["philox_state", "graphsafe_get_state"])
@parametrize("seed", SEEDS)
@parametrize("offset", [0, 8, 2**63])
def test_key_is_derived_from_seed_and_offset(api, seed, offset):
    assert reserve_keys(make_fake_generator(api, seed, offset)) == get_expected_keys(seed, offset)


@pytest.mark.gpu
@requires_gpu
@parametrize("seed", SEEDS)
def test_reservation_advances_the_current_state(seed):
    generator = torch.Generator(DEVICE).manual_seed(1)
    reserve_keys(generator)
    generator.graphsafe_set_state(torch.Generator(DEVICE).manual_seed(seed))
    assert reserve_keys(generator) == get_expected_keys(seed, 0)
    assert generator.get_offset() == 12


@pytest.mark.gpu
@requires_gpu
def test_cudnn_rnn_dropout_state_is_not_reinitialized():
    """cuDNN samples from its own state. PyTorch uses the generator only to reinitialize that."""
    lstm = torch.nn.LSTM(16, 16, num_layers=2, dropout=0.5, device=DEVICE)
    x, generator = torch.ones(5, 3, 16, device=DEVICE), torch.cuda.default_generators[0]

    def run_lstm_twice(between_calls):
        torch.manual_seed(0)
        lstm(x)
        between_calls()
        offset = generator.get_offset()
        return lstm(x)[0], generator.get_offset() - offset

    expected, _ = run_lstm_twice(lambda: None)
    actual, offset_increment = run_lstm_twice(lambda: rk.dropout(x))
    assert offset_increment == 0 and torch.equal(actual, expected)
    # Control: this comparison detects a reinitialization.
    reset, _ = run_lstm_twice(lambda: generator.set_offset(generator.get_offset() + 4))
    assert not torch.equal(reset, expected)


@pytest.mark.gpu
@requires_gpu
@parametrize("with_pytorch_thread", [False, True])
def test_concurrent_reservations_never_rewind_the_generator(with_pytorch_thread):
    if with_pytorch_thread and not hasattr(torch.Generator, "philox_state"):
        pytest.skip("without philox_state, Python cannot advance the offset atomically")
    generator, count = torch.Generator(DEVICE).manual_seed(0), 5000

    def sample_with_pytorch():
        for _ in range(count):
            torch.rand(1, device=DEVICE, generator=generator)

    sample_with_pytorch()
    expected_offset = generator.get_offset() * (1 + with_pytorch_thread) + 2 * count * 4
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(reserve_keys, generator, count) for _ in range(2)]
        if with_pytorch_thread:
            pool.submit(sample_with_pytorch).result()
    assert len({key for future in futures for key in future.result()}) == 2 * count
    assert generator.get_offset() == expected_offset
