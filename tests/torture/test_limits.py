import os
import random
import sys

import pytest

from emberstore.format.exchange import arrow
from torture import limits
from torture.damaging import watched
from torture.trials import Broken

CASES = {case.name: case for case in limits.CASES}


def test_every_declared_size_is_refused_under_the_cap(tmp_path):
    assert len(limits.run(tmp_path, len(CASES), seed=0)) == len(limits.CASES)


def test_a_size_that_is_accepted_or_refused_for_another_cause_fails(tmp_path):
    accepted = CASES["npy: dim"]._replace(forge=lambda *_: lambda: None)
    with pytest.raises(Broken, match="was accepted"):
        limits.attempt(accepted, tmp_path, random.Random(0))
    with pytest.raises(Broken, match="refused otherwise"):
        limits.attempt(CASES["npy: dim"]._replace(cause="other"), tmp_path, random.Random(0))


def without_guards(folder, count, seed):
    """Run in the child."""
    arrow.check_parquet = lambda *_: None
    watched.cap_memory(limits.MEMORY_CAP)
    case = CASES["parquet: page unpacked"]
    yield watched.Trial("believing", lambda: limits.attempt(case, folder, random.Random(0)))


def crashing(folder, count, seed):
    yield watched.Trial("crashing", os.abort)


def hanging(folder, count, seed):
    sys.modules["__main__"].PATIENCE_SECS = 0.1
    yield watched.Trial("hanging", lambda: os.read(os.pipe()[0], 1))


@pytest.mark.parametrize(
    ("trials", "complaint"),
    [
        pytest.param(
            without_guards,
            "believing: .*(MemoryError|alloc)",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux"),
        ),
        (crashing, "crashing: .*Aborted"),
        (hanging, "hanging: .*Timeout"),
    ],
)
def test_a_grab_for_memory_a_crash_and_a_hang_all_fail(tmp_path, trials, complaint):
    with pytest.raises(Broken, match=f"(?s){complaint}"):
        watched.in_child(trials, tmp_path, 1, 0)
