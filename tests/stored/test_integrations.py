"""Converted models, reports, optimizer hooks and stages that each release stored still load."""

import pickle
from pathlib import Path

import pytest
import torch

import regkernels as rk

pytest.importorskip("timm")
pytest.importorskip("peft")

from timm.models.vision_transformer import Block

from .store import compute_outputs
from .store_integrations import make_box_stages

FIXTURE_PATHS = sorted(Path(__file__).parent.glob("integrations-*.pt"))


@pytest.fixture(params=FIXTURE_PATHS, ids=lambda path: path.stem)
def stored(request):
    return torch.load(request.param, weights_only=False)


def test_layers_give_the_stored_outputs(stored):
    for name, entry in stored["layers"].items():
        layer = pickle.loads(pickle.dumps(entry["layer"]))
        torch.testing.assert_close(
            compute_outputs(layer, [entry["input"].clone()]),
            entry["outputs"],
            msg=lambda text, name=name: f"{name}: {text}",
        )


def test_box_stages_equal_new_ones():
    assert torch.load(FIXTURE_PATHS[-1], weights_only=False)["box_stages"] == make_box_stages()


def test_converted_blocks_revert(stored):
    block = rk.revert(stored["layers"]["timm_vit"]["layer"])
    assert [type(m) for m in block.modules()] == [
        type(m) for m in Block(8, 2, drop_path=0.4).modules()
    ]


def test_explanation_keeps_its_calls(stored):
    (call,) = stored["explanation"].calls
    assert (call.where, call.what, call.rate, call.elements) == ("0", "dropout", 0.25, 16)


def test_regularizer_keeps_its_strengths(stored):
    _, handle = stored["regularized"]
    assert (handle.l1, handle.l2, handle.noise, handle.max_norm) == (0.5, 0.25, 0.125, 9.0)
    handle.remove()


def test_schedule_of_a_converted_model_continues(stored):
    model, scheduler = stored["scheduled"]
    scheduler.step()
    assert [float(model[0].p), float(model[1].drop_prob)] == pytest.approx([0.2, 0.1])
