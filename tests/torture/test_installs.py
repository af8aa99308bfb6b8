"""The installs themselves need a package index and minutes: `make torture-installs`."""

import pytest

from torture import extras, installs
from torture.trials import Broken


def test_the_oldest_versions_follow_from_the_bounds():
    assert installs.oldest(["rocksdict>=0.3.29,<0.4"]) == ["rocksdict==0.3.29"]
    with pytest.raises(Broken, match="no lower bound"):
        installs.oldest(["numpy<3"])
    requirements = installs.PROJECT["dependencies"] + installs.EXTRAS
    assert len(installs.oldest(requirements)) == len(requirements)


def test_the_oldest_python_that_is_allowed_is_tried():
    assert installs.PROJECT["requires-python"] == f">={installs.PYTHONS[0]}"


def test_each_extra_for_users_has_a_job():
    for_developers = {"bench", "dev", "test", "torture"}
    tried = {*extras.JOBS, *extras.MANUAL, "plot"}
    assert installs.PROJECT["optional-dependencies"].keys() - for_developers == tried
