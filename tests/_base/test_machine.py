"""In a container, threads and warnings follow its limits and not the host."""

import os

import pytest

import emberstore as es
from emberstore._base import machine
from emberstore.tiers.runtime import Resources

GIB = 1 << 30
NO_LIMIT = 2**63 - 4096  # as version 1 writes it


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process in a cgroup of a host with 64 cores and 64 GiB."""

    def enter(version, group, limits, root="/"):
        """`limits` has cores and GiB for folders under the mount, which shows `root`."""
        files = {
            "proc/self/cgroup": f"5:cpuset:/x\n4:memory:{group}\n3:cpu,cpuacct:{group}\n0::/\n"
        }
        trees = {"set": "cgroup - rw,cpuset", "c pu": "cgroup - rw,cpu,cpuacct"}
        trees |= {"memory": "cgroup - rw,memory", "unified": "cgroup2 - rw"}
        if version == 2:
            files, trees = {"proc/self/cgroup": f"0::{group}\n"}, {"a ll": "cgroup2 none rw"}
        points = {str(tmp_path / name).replace(" ", r"\040"): rest for name, rest in trees.items()}
        files["proc/self/mountinfo"] = "".join(
            f"3{i} 2 0:3{i} {root} {point} rw shared:9 - {rest}\n"
            for i, (point, rest) in enumerate(points.items())
        )
        for folder, (cores, gib) in limits.items():
            quota, size = cores and int(cores * 50_000), gib and gib * GIB
            if version == 2:
                files[f"a ll/{folder}/cpu.max"] = f"{quota or 'max'} 50000\n"
                files[f"a ll/{folder}/memory.max"] = f"{size or 'max'}\n"
                files[f"a ll/{folder}/memory.stat"] = "anon 4096\n"
            else:
                files[f"c pu/{folder}/cpu.cfs_quota_us"] = f"{quota or -1}\n"
                files[f"c pu/{folder}/cpu.cfs_period_us"] = "50000\n"
                files[f"memory/{folder}/memory.limit_in_bytes"] = f"{size or NO_LIMIT}\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    host, sysconf = {"SC_PHYS_PAGES": 64 * GIB // os.sysconf("SC_PAGE_SIZE")}, os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: host.get(name) or sysconf(name))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    return enter


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "root", "limits", "cores", "gib"),
    [
        ("/", "/", {".": (None, None)}, 64, 64),
        ("/", "/", {".": (100, 100)}, 64, 64),
        ("/", "/", {".": (2.5, 3)}, 3, 3),
        ("/", "/", {".": (0.1, None)}, 1, 64),
        ("/pod/app", "/", {"pod": (4, 9), "pod/app": (6, 5), "pod/other": (1, 1)}, 4, 5),
        ("/pod/a:b", "/", {"pod": (None, 2), "pod/a:b": (6, None)}, 6, 2),
        ("/docker/1f", "/docker/1f", {".": (2, 7)}, 2, 7),
        ("/docker/1f/job", "/docker/1f", {".": (5, 7), "job": (3, 8)}, 3, 7),
        ("/moved", "/docker/1f", {".": (2, 7)}, 2, 7),
    ],
)
def test_the_tightest_limit_counts(container, version, group, root, limits, cores, gib):
    container(version, group, limits, root)
    assert (machine.cores(), machine.memory_bytes()) == (cores, gib * GIB)


def test_a_memory_limit_above_the_groups_that_can_be_seen(container, tmp_path):
    container(1, "/task/app", {".": (None, None)}, "/task/app")
    (tmp_path / "memory/memory.stat").write_text(f"rss 4096\nhierarchical_memory_limit {GIB}\n")
    assert machine.memory_bytes() == GIB


def test_without_cgroups_the_host_is_the_limit(container):
    assert (machine.cores(), machine.memory_bytes()) == (64, 64 * GIB)


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_follows_the_limits(container, version):
    container(version, "/pod/app", {"pod": (3, 2), "pod/app": (None, None)})
    assert [Resources.checked(threads).paced for threads in (2, 3)] == [True, False]
    with es.Store() as store:
        assert store.table("small", 4, capacity="1GiB").stats().threads == 3
        with pytest.warns(UserWarning, match=r"this machine has 2\.0 GiB"):
            store.table("large", 4, capacity="3GiB")
