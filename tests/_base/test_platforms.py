"""Systems other than the one at hand: without Linux's calls, or with no place for compiled code."""

import errno
import fcntl
import os

import pytest

import emberstore as es
from tests.support import run_python, truncate

WITHOUT_LINUX = """
    import ctypes, errno, mmap, os, sys, sysconfig
    import numba, pyarrow, rocksdict  # each has builds of its own for other systems

    sysconfig.get_config_vars()  # which it finds by the platform's name

    for name in dir(os):
        if name.startswith(("sched_", "posix_fa", "POSIX_FADV", "pidfd", "eventfd")) or name in (
            "O_DIRECT", "O_PATH", "O_NOATIME", "fdatasync", "preadv", "pwritev",
            "copy_file_range", "splice", "memfd_create", "getrandom", "pipe2", "unshare",
        ):
            delattr(os, name)
    for name in dir(mmap):
        if name.startswith("MADV_") or name in ("MAP_POPULATE", "MAP_STACK"):
            delattr(mmap, name)

    class Map(mmap.mmap):
        madvise = None

        def resize(self, size):
            raise SystemError("mmap: resizing not available--no mremap()")

    def send_to_sockets_only(*arguments):
        raise OSError(errno.ENOTSOCK, "Socket operation on non-socket")

    def hide(event, arguments):
        if event in ("open", "os.listdir", "os.scandir"):
            if str(arguments[0]).startswith(("/proc", "/sys")):
                raise FileNotFoundError(errno.ENOENT, "No such file", arguments[0])
        if event == "ctypes.dlsym" and arguments[1] in (
            "on_exit", "renameat2", "syncfs", "sync_file_range", "malloc_trim", "prctl",
        ):
            raise AttributeError(arguments[1])

    mmap.mmap, os.sendfile, sys.platform = Map, send_to_sockets_only, "darwin"
    sys.addaudithook(hide)
    os.chdir(sys.argv[1])
    sys.path.insert(0, sys.argv[2])

    import numpy as np
    import emberstore as es
    from emberstore.tools.cli import main

    ids = np.arange(20_000)
    with es.Store("store", direct_io=True) as store:
        table = store.table(
            "t", 4, capacity=5_000, initializer=es.init.Constant(0), optimizer=es.optim.SGD(lr=1)
        )
        for _ in range(2):
            for batch in es.prefetched(np.split(ids, 10), lambda batch: {table: batch}):
                table.update(batch, np.ones_like(table.lookup(batch)) * batch[:, None])
            store.commit()
        store.snapshot("snapshot")
        assert table.stats().disk_reads and not table.stats().huge_pages
    with es.Store("copy") as store:
        store.restore("snapshot")
    for path in ("store", "copy"):
        with es.Store(path, read_only=True) as store:
            assert (store["t"].lookup(ids) == -2 * ids[:, None]).all()
    for line in (
        "verify store",
        "inspect snapshot",
        "export store rows.parquet",
        "import rows.parquet imported --table t",
        "stress --rows 2k --steps 4 --batch 100",
    ):
        assert main(line.split()) == 0, line
"""


@pytest.mark.slow
def test_everything_works_without_the_calls_that_only_linux_has(tmp_path, pytestconfig):
    output = run_python(WITHOUT_LINUX, tmp_path, pytestconfig.rootpath)
    assert "store is whole" in output
    assert "right: all 2,000 rows" in output


@pytest.mark.parametrize("supported", [True, False])
def test_a_commit_flushes_the_drive_where_fsync_does_not(store, monkeypatch, supported):
    """As on macOS, where some filesystems refuse that and have only fsync."""
    flushed, synced = [], []

    def control(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        flushed.append(descriptor)
        if not supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    store.table("t", 1).lookup([1])
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", control)
        patch.setattr(os, "fsync", synced.append)
        store.commit()
    assert flushed
    assert len(synced) == (0 if supported else len(flushed))


def test_windows_is_told_that_it_is_not_supported():
    code = """
        import sys
        sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "win32", None, None
        try:
            import emberstore
        except ImportError as error:
            print(error)
    """
    assert "does not support Windows" in run_python(code)


HASH = """
    import resource, sys
    import emberstore as es
    from emberstore._base.hashing import _hash_each

    if sys.argv[1:]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
    print(es.hash_ids("a"), "cached" if _hash_each.stats.cache_hits else "compiled")
"""


@pytest.mark.slow
def test_compiled_code_that_cannot_be_saved_or_loaded_is_compiled_again(tmp_path):
    def run(*file_size_limit):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        value, how = run_python(HASH, *file_size_limit, env=environment).split()
        assert int(value) == es.hash_ids("a")
        return how

    assert [run(0), run()] == ["compiled", "compiled"]
    for file in tmp_path.rglob("*.nb?"):
        truncate(file)
    assert [run(), run()] == ["compiled", "cached"]
