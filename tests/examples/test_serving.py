import re

import pytest

from tests.examples.test_examples import figures, run_script


@pytest.mark.slow
def test_the_whole_way_from_trainer_to_client(tmp_path):
    done = run_script("serving.py", "--items", 20_000, "--rounds", 3, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = dict(re.findall(r"^(\S.*?)  +(.*)$", done.stdout, re.MULTILINE))
    sizes, errors, roundings = zip(
        *(figures(report[f"Step {n}"]) for n in (10, 20, 30)), strict=True
    )
    assert 0 < max(sizes[1:]) < sizes[0] / 10
    assert errors[0] > errors[1] > errors[2]
    assert 0 < max(roundings) < 0.02
    assert report["Found"] == "'item 0': True, 'no such item': False"
