"""The objects that each release stored load, and give the same results for a seed."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import regkernels as rk

pytest.importorskip("timm")

from .store import compute_outputs, create_layers, create_scheduled_model

FIXTURE_PATHS = sorted(Path(__file__).parent.glob("[0-9]*.pt"))


@pytest.fixture(params=FIXTURE_PATHS, ids=lambda path: path.stem)
def stored(request):
    return torch.load(request.param, weights_only=False)


def test_pickled_layers_give_the_same_results(stored):
    for entry in stored["layers"]:
        layer = pickle.loads(pickle.dumps(entry["layer"]))
        torch.testing.assert_close(
            compute_outputs(layer, entry["inputs"]),
            entry["outputs"],
            msg=lambda text, layer=layer: f"{layer!r}: {text}",
        )


def test_state_dicts_load_into_new_layers(stored):
    # Each release appends layers, so an earlier release stored a prefix of the current list.
    layers = create_layers()[: len(stored["layers"])]
    for entry, (layer, *_) in zip(stored["layers"], layers, strict=True):
        # add_dropblock has since moved its layers, which have no state, within each block.
        same_modules = entry["state_dict"] is not None and not hasattr(layer, "layer4")
        assert repr(layer) == repr(entry["layer"]) or not same_modules
        if entry["state_dict"] is not None:
            layer.load_state_dict(entry["state_dict"])
        torch.testing.assert_close(
            compute_outputs(copy.deepcopy(layer), entry["inputs"]), entry["outputs"]
        )


def test_result_tuples_and_reports_keep_their_types(stored):
    assert type(stored["mixed"]) is rk.Mixed
    assert type(stored["mixed_with_mask"]) is rk.MixedWithMask
    assert type(stored["conversion"]) is rk.nn.Conversion
    assert str(stored["conversion"]) == "the model (Dropout): converted"


def test_schedule_continues(stored):
    resumed = create_scheduled_model()
    resumed[1].step()
    resumed[1].load_state_dict(stored["scheduler_state"])
    for model, scheduler in stored["scheduled"], resumed:
        scheduler.step()
        assert scheduler.get_last_p() == [0.2] and model[0].p == 0.2
