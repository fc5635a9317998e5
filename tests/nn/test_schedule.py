"""RateScheduler in eager mode. test_scheduled_graphs.py covers compilation and graph capture."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize

COPY_FUNCTIONS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def create_model():
    residual = rk.nn.StochasticResidual(nn.Linear(4, 4), 0.2)
    layers = nn.BatchNorm1d(4), nn.Dropout(0.4), rk.nn.DropPath(0.8), residual
    return rk.convert(nn.Sequential(*layers))


def create_encoder_layer():
    return rk.convert(nn.TransformerEncoderLayer(8, 2, 16, 0.5, batch_first=True))


def assert_rates_scaled(model, factor):
    rates = [model[1].p, model[2].drop_prob, model[3].p]
    assert all(type(rate) is float for rate in rates)
    assert rates == pytest.approx([0.4 * factor, 0.8 * factor, 0.2 * factor])


@pytest.mark.parametrize(
    "schedule, factor", [("linear", 0.1), ("curriculum", 1 - 1 / math.e), (lambda t: t / 2, 0.5)]
)
def test_schedule_values(schedule, factor):
    model = create_model()
    scheduler = rk.nn.RateScheduler(model, 10, schedule)
    assert_rates_scaled(model, 0)
    scheduler.step()
    assert_rates_scaled(model, factor)
    model.bfloat16()(torch.ones(8, 4, dtype=torch.bfloat16)).sum().backward()
    assert_rates_scaled(model, factor)
    assert model.state_dict().keys() == create_model().state_dict().keys()


def test_dropblock_scheduler_selects_dropblock_layers_and_loads_its_state():
    model = nn.Sequential(rk.nn.DropBlock2d(0.25, 3), rk.nn.Dropout(0.1), rk.nn.DropBlock2d(0.5, 3))
    scheduler = rk.nn.DropBlockScheduler(model, steps=4)
    for factor in 0, 0.25, 0.5, 0.75, 1, 1:
        assert [layer.p for layer in model] == [0.25 * factor, 0.1, 0.5 * factor]
        scheduler.step()
    released_state = {"steps": 4, "last_step": 2, "targets": [0.25, 0.5]}
    scheduler.load_state_dict(released_state)
    assert [model[0].p, model[2].p] == [0.125, 0.25] and scheduler.state_dict() == released_state
    assert rk.nn.DropBlockScheduler(copy.deepcopy(model), steps=4).targets == [0.25, 0.5]


@parametrize("is_scheduler_first", [False, True])
def test_schedule_resumes_from_optimizer_state(is_scheduler_first):
    model = create_model()
    optimizer = torch.optim.Adam(model.parameters())
    rk.nn.RateScheduler(model, 4, optimizer=optimizer)
    optimizer.step(), optimizer.step(lambda: None)
    state, model = copy.deepcopy(optimizer.state_dict()), create_model()
    optimizer = torch.optim.Adam(model.parameters())
    actions = [
        lambda: optimizer.load_state_dict(state),
        lambda: rk.nn.RateScheduler(model, 4, optimizer=optimizer),
    ]
    for action in reversed(actions) if is_scheduler_first else actions:
        action()
    assert_rates_scaled(model, 0.5)
    optimizer.step()
    assert_rates_scaled(model, 0.75)


@parametrize("use_buffers", [False, True])
def test_averaged_model_follows_the_schedule(use_buffers):
    model = create_model()
    scheduler = rk.nn.RateScheduler(model, 2)
    averaged = AveragedModel(model, use_buffers=use_buffers, avg_fn=lambda old, new, _: new)
    scheduler.step()
    averaged.update_parameters(model)
    assert_rates_scaled(averaged.module, 0.5)


@parametrize("copy_function", COPY_FUNCTIONS)
def test_copy_with_optimizer_and_scheduler_is_independent(copy_function):
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = rk.nn.RateScheduler(model, 4, optimizer=optimizer)
    model_copy, optimizer_copy, _ = copy_function((model, optimizer, scheduler))
    optimizer_copy.step(), optimizer_copy.step(), optimizer.step()
    assert_rates_scaled(model, 0.25)
    assert_rates_scaled(model_copy, 0.5)


def test_assigned_rate_takes_effect_and_is_the_next_target():
    layer = rk.nn.Dropout(0.5)
    old_scheduler = rk.nn.RateScheduler(layer, 2)
    layer.p = 0.1
    old_scheduler.step()
    assert layer.p == 0.1
    scheduler = rk.nn.RateScheduler(layer, 2)
    scheduler.step(), old_scheduler.step(), old_scheduler.remove()
    assert layer.p == 0.05


@parametrize("model_name", ["encoder_layer", "lstm", "t5", "bart", "gpt2"])
def test_nothing_is_dropped_at_factor_zero(model_name):
    if model_name == "encoder_layer":
        model, inputs = create_encoder_layer(), {"src": make_random_tensor((2, 5, 8))}
    elif model_name == "lstm":
        model, inputs = nn.LSTM(8, 8, 2, dropout=0.5), {"input": make_random_tensor((2, 5, 8))}
    else:
        model, inputs = getattr(
            pytest.importorskip("tests.integrations.models"), f"make_{model_name}"
        )(0.5)
    expected = rk.convert(model).eval()(**inputs)[0]
    scheduler = rk.nn.RateScheduler(model.train(), 2)
    torch.testing.assert_close(model(**inputs)[0], expected)
    scheduler.step()
    assert not torch.allclose(model(**inputs)[0], expected, atol=0.01)


@parametrize("undo", ["remove", "revert"])
def test_remove_and_revert_restore_the_model(undo):
    def get_structure():
        return [(type(m), set(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]

    model = nn.TransformerEncoderLayer(8, 2, 16, 0.5)
    structures = {"revert": get_structure()}
    optimizer = torch.optim.SGD(rk.convert(model).parameters())
    structures["remove"] = get_structure()
    scheduler = rk.nn.RateScheduler(model, 4, optimizer=optimizer)
    optimizer.step()
    assert (model.dropout.p, model.self_attn.dropout) == (0.125, 0.125)
    scheduler.remove() if undo == "remove" else rk.revert(model)
    optimizer.step()
    assert (model.dropout.p, model.self_attn.dropout) == (0.5, 0.5)
    assert get_structure() == structures[undo]
    assert scheduler.last_step == (1 if undo == "remove" else 2)


@parametrize("strict", [False, True])
def test_scheduled_model_exports_in_eval_mode(strict):
    model, x = create_encoder_layer().eval(), make_random_tensor((2, 5, 8))
    rk.nn.RateScheduler(model, 2).step()
    program = torch.export.export(model, (x,), strict=strict)
    assert not program.constants
    torch.testing.assert_close(program.module()(x), model(x))


def test_invalid_arguments_change_nothing():
    model = create_model()
    for layers, options, message in [
        ([model, nn.Dropout()], {}, "rk.convert"),
        (nn.TransformerEncoderLayer(8, 2), {}, "rk.convert"),
        (iter(()), {}, "layers must be"),
        (model, {"schedule": "cosine"}, "schedule must be one of"),
        (model, {"schedule": lambda step: 2.0}, "scheduled rate must be between"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.nn.RateScheduler(layers, 5, **options)
    assert_rates_scaled(model, 1)
