"""A pytest plugin, with which layers move distinct rows even when their results stay on the CPU."""

import pytest

from emberstore.nn.torch import _inputs


@pytest.fixture(autouse=True)
def _distinct_rows(monkeypatch):
    checked = _inputs.checked_transfer
    monkeypatch.setattr(_inputs, "checked_transfer", lambda given: checked(given) or "distinct")
