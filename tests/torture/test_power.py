import pytest

from torture import power
from torture.crashing import mounts


def test_power_cuts_lose_nothing_unless_a_sync_is_left_out(tmp_path):
    if reason := mounts.why_no_image(tmp_path):
        pytest.skip(f"an ext4 image cannot be mounted here: {reason}")
    outcomes = power.run(tmp_path, 5, seed=0)
    assert sum("failed as it should" in outcome for outcome in outcomes) == 8
    assert outcomes.total() == 5 + 8
