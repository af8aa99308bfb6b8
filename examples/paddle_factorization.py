"""Factorize a sparse COO tensor of ratings in Paddle, with most rows on disk."""

import sys

import factorization
import numpy as np
import paddle
from log_files import LogError
from paddle import Tensor

import emberstore as es
import emberstore.nn.paddle as enn


class Factorization(paddle.nn.Layer):
    """SVD++: a user is a row of their own, plus the rows of the items that they have rated."""

    def __init__(self, users: es.Table, items: es.Table, history: es.Table) -> None:
        super().__init__()
        self.users, self.items = enn.Embedding(users), enn.Embedding(items)
        self.history = enn.EmbeddingBag(history, mode="sqrtn")

    def forward(self, users: Tensor, ratings: Tensor, at: Tensor) -> Tensor:
        rows, columns = at
        ones = paddle.ones_like(ratings.values())  # each rating weighs 1
        rated = paddle.sparse.sparse_coo_tensor(ratings.indices(), ones, ratings.shape)
        user = self.users(users) + self.history(rated)
        user, item = user.index_select(rows), self.items(columns)
        return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(axis=1)


class Model:
    def __init__(self, *tables: es.Table) -> None:
        self.layer = Factorization(*tables)
        self.optimizer = enn.TableOptimizer(self.layer)

    def learn(self, known: factorization.Block) -> None:
        users, ratings = tensors(known)
        predictions = self.layer(users, ratings, ratings.indices())
        ((predictions - ratings.values()).square().sum() / 2).backward()
        self.optimizer.step()

    @paddle.no_grad()
    def predict(self, known: factorization.Block, indices: np.ndarray) -> np.ndarray:
        return self.layer(*tensors(known), paddle.to_tensor(indices)).numpy()


def tensors(block: factorization.Block) -> tuple[Tensor, Tensor]:
    ratings = paddle.sparse.sparse_coo_tensor(block.indices, block.values, block.shape)
    return paddle.to_tensor(block.users), ratings


def main(arguments: list[str] | None = None) -> None:
    factorization.run(Model, __doc__, arguments)


if __name__ == "__main__":
    try:
        main()
    except (LogError, es.EmberstoreError) as error:
        sys.exit(f"error: {error}")
