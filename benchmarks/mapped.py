"""Peers that map one file and leave caching to the system: `numpy.memmap` and LMDB.

Neither has a cache of its own, so with a warm page cache each has the whole table in memory.
Both group equal ids and take Adagrad's step in compiled code, on every core that they are given.
"""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np

from benchmarks.workload import Step, Workload

_READERS = 8  # A page fault reads one page, so it takes several threads to keep a disk busy.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


class Memmap:
    """An array of rows in a file, and a hash index in memory that is at most half full."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        folder.mkdir()
        self._file = folder / "table.rows"
        with self._file.open("wb") as file:
            for part in workload.parts():
                file.write(_first_rows(workload, part))
        self._index = _new_index(workload.rows)
        _group(workload.ids, self._index)  # The ids are distinct, so a group is a row's number.
        self.index_bytes = self._index.nbytes
        self.open()

    def open(self, cold: bool = False) -> None:
        self._cold, self._map = cold, np.memmap(self._file, np.float32, "r+")
        self._map.base.madvise(mmap.MADV_RANDOM)
        self._rows = np.asarray(self._map).reshape(self.workload.rows, -1)

    def read(self, ids: np.ndarray) -> np.ndarray:
        positions = _find(self._index, ids)
        _advise(self._rows.ctypes.data, self._rows.strides[0], positions)
        return self._rows[positions]

    def step(self, step: Step) -> np.ndarray:
        groups, lasts, earlier = _group(step.ids, _new_index(len(step.ids)))
        positions = _find(self._index, step.ids[lasts])
        if self._cold:
            _advise(self._rows.ctypes.data, self._rows.strides[0], positions)
        vectors = _gather(self._rows, positions, groups)
        _adagrad(self._rows, positions, lasts, earlier, self.workload.grads, self.workload.lr)
        return vectors

    def sync(self) -> None:
        self._map.flush()

    def close(self) -> None:
        del self._map, self._rows


class Lmdb:
    """LMDB with no syncs or locks, loaded in order. A step's keys are sorted integers.

    With a warm page cache the map is writable and all steps share a transaction, so a page is
    copied once. With a cold one a writable map would read each page that it overwrites, so it is
    off; and each step commits, so that several threads can read the next one's rows.
    """

    index_bytes = 0

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload, self._folder = workload, folder
        self._readers = ThreadPoolExecutor(_READERS)
        self.open()
        order = workload.ids.view(np.uint64).argsort()
        for part in workload.parts():
            self._put(workload.ids[order[part]], _first_rows(workload, order[part]), append=True)
            self._commit()

    def open(self, cold: bool = False) -> None:
        import lmdb

        off = dict.fromkeys(["sync", "metasync", "lock", "readahead", "meminit"], False)
        size = 64 * self.workload.rows * self.workload.dim + (1 << 30)
        self._env = lmdb.open(str(self._folder), size, writemap=not cold, max_dbs=1, **off)
        self._cold, self._db = cold, self._env.open_db(b"rows", integerkey=True)
        self._transaction = self._env.begin(self._db, write=True, buffers=True)

    def read(self, ids: np.ndarray) -> np.ndarray:
        def committed(part: np.ndarray) -> np.ndarray:
            with self._env.begin(self._db, buffers=True) as transaction:
                return self._get(transaction, part)

        return np.concatenate(list(self._readers.map(committed, np.array_split(ids, _READERS))))

    def step(self, step: Step) -> np.ndarray:
        groups, lasts, earlier = _group(step.ids, _new_index(len(step.ids)))
        order = step.ids[lasts].view(np.uint64).argsort()
        ids, positions = step.ids[lasts[order]], np.empty_like(order)
        positions[order] = np.arange(len(order))
        rows = self.read(ids) if self._cold else self._get(self._transaction, ids)
        vectors = _gather(rows, positions, groups)
        _adagrad(rows, positions, lasts, earlier, self.workload.grads, self.workload.lr)
        self._put(ids, rows)
        if self._cold:
            self._commit()
        return vectors

    def sync(self) -> None:
        self._commit()
        self._env.sync(True)

    def close(self) -> None:
        self._env.close()

    def _commit(self) -> None:
        self._transaction.commit()
        self._transaction = self._env.begin(self._db, write=True, buffers=True)

    def _get(self, transaction, ids: np.ndarray) -> np.ndarray:
        data = bytearray().join(map(transaction.get, ids.view("V8").tolist()))
        return np.frombuffer(data, np.float32).reshape(-1, 2 * self.workload.dim)

    def _put(self, ids: np.ndarray, rows: np.ndarray, append: bool = False) -> None:
        values = rows.view(f"V{rows.strides[0]}").ravel().tolist()
        pairs = zip(ids.view("V8").tolist(), values, strict=True)
        self._transaction.cursor().putmulti(pairs, append=append)


def _first_rows(workload: Workload, positions: np.ndarray) -> np.ndarray:
    vectors = workload.first_vectors(positions)
    return np.hstack([vectors, np.zeros_like(vectors)])


def _new_index(ids: int) -> np.ndarray:
    """A slot holds an id and its group, or -1, so that a probe touches one cache line."""
    return np.full((1 << (2 * ids - 1).bit_length(), 2), -1, np.int64)


@numba.njit(inline="always")
def _slot(index, row_id):
    mask = len(index) - 1
    slot = np.int64((np.uint64(row_id) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & mask
    while index[slot, 1] >= 0 and index[slot, 0] != row_id:
        slot = (slot + 1) & mask
    return slot


@numba.njit
def _group(ids, index):
    """Each id's group, where each group's id last appears, and where each id appeared before."""
    groups, lasts, earlier, count = np.empty_like(ids), np.empty_like(ids), np.empty_like(ids), 0
    for i in range(len(ids)):
        slot = _slot(index, ids[i])
        if index[slot, 1] < 0:
            index[slot, 0], index[slot, 1], lasts[count] = ids[i], count, -1
            count += 1
        groups[i] = group = index[slot, 1]
        earlier[i], lasts[group] = lasts[group], i
    return groups, lasts[:count], earlier


@numba.njit(parallel=True)
def _find(index, ids):
    positions = np.empty_like(ids)
    for i in numba.prange(len(ids)):
        positions[i] = index[_slot(index, ids[i]), 1]
    return positions


@numba.njit(parallel=True)
def _advise(address, row_bytes, positions):
    """Have all of the rows' pages read at once."""
    for i in numba.prange(len(positions)):
        start = address + positions[i] * row_bytes
        _madvise(
            start - start % mmap.PAGESIZE, row_bytes + start % mmap.PAGESIZE, mmap.MADV_WILLNEED
        )


@numba.njit(parallel=True)
def _gather(rows, positions, groups):
    vectors = np.empty((len(groups), rows.shape[1] // 2), np.float32)
    for i in numba.prange(len(groups)):
        row = rows[positions[groups[i]]]
        for j in range(vectors.shape[1]):
            vectors[i, j] = row[j]
    return vectors


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def _adagrad(rows, positions, lasts, earlier, grads, lr):
    dim, parts = grads.shape[1], numba.get_num_threads()
    for part in numba.prange(parts):
        total = np.empty(dim, np.float32)
        # Frequent ids have the first groups, so the threads take groups in turn.
        for group in range(part, len(lasts), parts):
            total[:], at = 0, lasts[group]
            while at >= 0:
                for j in range(dim):
                    total[j] += grads[at, j]
                at = earlier[at]
            vector, squares = rows[positions[group], :dim], rows[positions[group], dim:]
            for j in range(dim):
                squares[j] += total[j] * total[j]
                vector[j] -= np.float32(lr) * total[j] / (np.sqrt(squares[j]) + np.float32(1e-10))
