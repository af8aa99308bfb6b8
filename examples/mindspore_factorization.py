"""Factorize ratings in MindSpore, with most rows on disk."""

import sys

import factorization
import mindspore as ms
import numpy as np
from log_files import LogError
from mindspore import Tensor

import emberstore as es
import emberstore.nn.mindspore as enn


class Factorization(ms.nn.Cell):
    """SVD++: a user is a row of their own, plus the rows of the items that they have rated."""

    def __init__(self, users: es.Table, items: es.Table, history: es.Table) -> None:
        super().__init__()
        self.users, self.items = enn.Embedding(users), enn.Embedding(items)
        self.history = enn.EmbeddingBag(history, mode="sqrtn")

    def construct(self, users: Tensor, rated: ms.COOTensor, rows: Tensor, items: Tensor) -> Tensor:
        user = self.users(users) + self.history(rated)
        user, item = ms.ops.gather(user, rows, 0), self.items(items)
        return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(axis=1)


class Model:
    def __init__(self, *tables: es.Table) -> None:
        self.cell = Factorization(*tables)
        self.optimizer = enn.TableOptimizer(self.cell)

    def learn(self, known: factorization.Block) -> None:
        def loss() -> Tensor:
            errors = self.cell(*inputs(known, known.indices)) - Tensor(known.values)
            return errors.square().sum() / 2

        ms.grad(loss, None, self.cell.trainable_params())()  # the tables keep their gradients
        self.optimizer.step()

    def predict(self, known: factorization.Block, indices: np.ndarray) -> np.ndarray:
        return self.cell(*inputs(known, indices)).asnumpy()


def inputs(known: factorization.Block, at: np.ndarray) -> tuple:
    rated = ms.COOTensor(Tensor(known.indices.T), ms.ops.ones(len(known.values)), known.shape)
    return Tensor(known.users), rated, Tensor(at[0]), Tensor(at[1])


def main(arguments: list[str] | None = None) -> None:
    factorization.run(Model, __doc__, arguments)


if __name__ == "__main__":
    try:
        main()
    except (LogError, es.EmberstoreError) as error:
        sys.exit(f"error: {error}")
