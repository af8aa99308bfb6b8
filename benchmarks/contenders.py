"""emberstore and its peers behind one interface: a lookup and an Adagrad update for each step."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import rocksdict
import torch

import emberstore as es
from benchmarks.workload import Step, Workload


class Emberstore:
    def __init__(
        self, workload: Workload, folder: Path, capacity: int | str, optimizer=None, **options
    ) -> None:
        self.workload = workload
        self.store = es.Store(folder, **options)
        optimizer = optimizer or es.optim.Adagrad(lr=workload.lr)
        types = {"dtype": workload.dtype, "state_dtype": workload.state_dtype}
        self.table = self.store.table(
            "t", workload.dim, capacity=capacity, optimizer=optimizer, **types
        )
        for part in workload.parts():
            self.table.assign(workload.ids[part], workload.first_vectors(part))

    def step(self, step: Step, model=lambda: None) -> np.ndarray:
        workload = self.workload
        if workload.bag > 1:
            vectors = self.table.pool(step.ids, workload.offsets, mode="sum")
            self.table.update_pooled(step.ids, workload.offsets, workload.grads, mode="sum")
        else:
            vectors = self.table.lookup(step.ids)
            model()
            self.table.update(step.ids, workload.grads)
        return vectors

    def close(self) -> None:
        self.store.close(commit=False)


class EmberstoreTables:
    def __init__(self, workload: Workload, folder: Path, capacity: int) -> None:
        self.store, rule = es.Store(folder), es.optim.Adagrad(lr=workload.lr)
        names = [f"t{number}" for number in range(workload.tables)]
        self.grads = dict(zip(names, np.split(workload.grads, len(names)), strict=True))
        for name in names:
            table = self.store.table(name, workload.dim, capacity=capacity, optimizer=rule)
            for part in workload.parts():
                table.assign(workload.ids[part], workload.first_vectors(part))

    def step(self, step: Step) -> dict[str, np.ndarray]:
        ids = dict(zip(self.grads, step.ids.reshape(len(self.grads), -1), strict=True))
        vectors = self.store.lookup(ids)
        self.store.update({name: (ids[name], grads) for name, grads in self.grads.items()})
        return vectors

    def close(self) -> None:
        self.store.close(commit=False)


class Fbgemm:
    """FBGEMM's CPU table, with Adagrad fused into its backward pass. It is handed row numbers.

    Single ids go in as bags of one, which is over twice as fast as its mode without pooling.
    """

    def __init__(self, workload: Workload, threads: int) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self.threads = threads
        shape = workload.rows, workload.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self.layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [shape] * workload.tables,
            optimizer=ops.OptimType.EXACT_ADAGRAD,
            learning_rate=workload.lr,
            eps=1e-10,
            weights_precision=ops.SparseType(workload.dtype.replace("float", "fp")),
        )
        for weights in self.layer.split_embedding_weights():
            for part in workload.parts():
                weights[part[0] : part[-1] + 1] = torch.from_numpy(workload.first_vectors(part))
        self.use(workload)

    def use(self, workload: Workload) -> None:
        self.offsets = torch.from_numpy(workload.offsets)
        self.grads = torch.from_numpy(np.hstack(np.split(workload.grads, workload.tables)))

    def step(self, step: Step) -> np.ndarray:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        vectors = self.layer(torch.from_numpy(step.positions), self.offsets)
        vectors.backward(self.grads)
        return vectors.detach().numpy()

    def close(self) -> None:
        del self.layer


class TorchEmbedding:
    """`nn.Embedding(sparse=True)`. It is handed row numbers, so it hashes nothing."""

    def __init__(self, workload: Workload, threads: int) -> None:
        self.threads = threads
        weights = np.concatenate([workload.first_vectors(part) for part in workload.parts()])
        self.layer = torch.nn.Embedding.from_pretrained(
            torch.from_numpy(weights), freeze=False, sparse=True
        )
        self.optimizer = torch.optim.Adagrad(self.layer.parameters(), lr=workload.lr)
        self.grads = torch.from_numpy(workload.grads)
        torch.sparse.check_sparse_tensor_invariants.disable()

    def step(self, step: Step) -> np.ndarray:
        torch.set_num_threads(self.threads)
        self.optimizer.zero_grad()
        vectors = self.layer(torch.from_numpy(step.positions))
        vectors.backward(self.grads)
        self.optimizer.step()
        return vectors.detach().numpy()

    def close(self) -> None:
        del self.layer, self.optimizer


class LruOverRocksdict:
    """What one would write in an afternoon: an `OrderedDict` over rocksdict with its defaults.

    It still works in batches: ids are de-duplicated, misses are read in one call, evictions are
    written in one call without the log, and the arithmetic is vectorized.
    """

    def __init__(self, workload: Workload, folder: Path, capacity: int) -> None:
        self.workload, self.capacity = workload, capacity
        self.cache: OrderedDict[int, bytes] = OrderedDict()
        self.db = rocksdict.Rdict(str(folder), rocksdict.Options(raw_mode=True))
        self.no_log = rocksdict.WriteOptions()
        self.no_log.disable_wal = True
        for part in workload.parts():
            vectors = workload.first_vectors(part)
            self._put(workload.ids[part].tolist(), np.hstack([vectors, np.zeros_like(vectors)]))

    def step(self, step: Step) -> np.ndarray:
        dim = self.workload.dim
        distinct, groups = np.unique(step.ids, return_inverse=True)
        ids = distinct.tolist()
        missing = [row_id for row_id in ids if row_id not in self.cache]
        self.cache.update(zip(missing, self.db.get(list(map(_key, missing))), strict=True))
        data = bytearray().join([self.cache[row_id] for row_id in ids])
        rows = np.frombuffer(data, np.float32).reshape(-1, 2 * dim)
        vectors = rows[groups, :dim]

        grads = torch.zeros(len(ids), dim)
        grads.index_add_(0, torch.from_numpy(groups), torch.from_numpy(self.workload.grads))
        rows[:, dim:] += np.square(grads.numpy())
        rows[:, :dim] -= self.workload.lr * grads.numpy() / (np.sqrt(rows[:, dim:]) + 1e-10)
        self._put(ids, rows)
        return vectors

    def _put(self, ids: list[int], rows: np.ndarray) -> None:
        values = rows.view(f"V{rows.strides[0]}").ravel().tolist()
        for row_id, value in zip(ids, values, strict=True):
            self.cache[row_id] = value
            self.cache.move_to_end(row_id)
        evicted = rocksdict.WriteBatch(raw_mode=True)
        while len(self.cache) > self.capacity:
            row_id, value = self.cache.popitem(last=False)
            evicted.put(_key(row_id), value)
        self.db.write(evicted, self.no_log)

    def close(self) -> None:
        self.db.close()


def _key(row_id: int) -> bytes:
    return row_id.to_bytes(8, "big", signed=True)
