from types import SimpleNamespace

import numpy as np
import pytest

from torture import serving
from torture.trials import Broken


def test_a_short_load(tmp_path):
    outcomes = serving.run(tmp_path, 3, seed=0)
    assert outcomes["answers checked"] > 0
    assert outcomes["links published"] > 1


def test_an_answer_that_mixes_two_commits_is_noticed():
    ids = np.arange(100, 200)
    vectors, found = serving.rows_at(30, ids)
    result = SimpleNamespace(
        get_response=lambda: {"parameters": {"step": 30}},
        as_numpy={"vectors": vectors, "found": found}.get,
    )
    assert serving.check(result, ids, 1) == 30
    vectors[50:] = serving.rows_at(31, ids[50:])[0]
    with pytest.raises(Broken, match="not all of step 30"):
        serving.check(result, ids, 1)
