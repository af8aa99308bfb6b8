"""A PyTorch model over a table, and its twin over `torch.nn.Embedding`."""

import numpy as np
import torch

import emberstore as es
import emberstore.nn.torch as enn

ROWS, DIM = 40, 4
START = np.random.default_rng(0).normal(size=(ROWS, DIM)).astype(np.float32)


def filled(store, name="t", **settings):
    table = store.table(name, DIM, **{"capacity": 4, "optimizer": es.optim.SGD(0.1)} | settings)
    table.assign(np.arange(ROWS), START)
    return table


def matrix(table):
    return torch.from_numpy(table.lookup(np.arange(ROWS), train=False))


def dense(kind=torch.nn.Embedding, **options):
    return kind.from_pretrained(torch.tensor(START), freeze=False, **options)


def batches(count):
    return torch.from_numpy(np.random.default_rng(1).integers(0, ROWS, (count, 6, 3)))


class Model(torch.nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = embedding, torch.nn.Linear(3 * DIM, 1)

    def forward(self, ids):
        return (self.head(self.embedding(ids).tanh().flatten(1)) - 1).square().mean()


class Twins:
    """Each model comes with its optimizers, all SGD at the same rate."""

    def __init__(self, table):
        self.table = table
        self.ours, self.theirs = Model(enn.Embedding(table)), Model(dense())
        self.tables = enn.TableOptimizer(self.ours)
        self.head = torch.optim.SGD(self.ours.parameters(), lr=0.1)
        self.all = torch.optim.SGD(self.theirs.parameters(), lr=0.1)

    def train_theirs(self, batches):
        for batch in batches:
            self.all.zero_grad()
            self.theirs(batch).backward()
            self.all.step()

    def assert_alike(self):
        assert not torch.equal(matrix(self.table), torch.tensor(START))
        torch.testing.assert_close(matrix(self.table), self.theirs.embedding.weight)
        torch.testing.assert_close(self.ours.head.weight, self.theirs.head.weight)
