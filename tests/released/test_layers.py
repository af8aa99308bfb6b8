"""A program written for the release's layers runs unchanged, and learns what it did then."""

import json
from pathlib import Path

import pytest

from tests.released import layers_program


def test_the_program_gives_the_releases_figures():
    expected = json.loads(Path(__file__).with_name("layers_figures.json").read_text())
    found = layers_program.main()
    assert found["keys"] == expected["keys"]
    assert found["figures"] == pytest.approx(expected["figures"], rel=1e-4)
