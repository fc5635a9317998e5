import pytest

import regkernels as rk
from regkernels.integrations import attention_wrappers, functional_wrappers


@pytest.fixture(autouse=True)
def _remove_size_thresholds(monkeypatch):
    monkeypatch.setattr(functional_wrappers, "MIN_MASK_SIZE", 0)
    monkeypatch.setattr(attention_wrappers, "MIN_SCORE_COUNT", 0)


@pytest.fixture
def enabled():
    rk.enable()
    yield
    rk.disable()
