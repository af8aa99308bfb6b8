"""Factorize a sparse COO tensor of ratings in PyTorch, with most rows on disk."""

import sys

import factorization
import numpy as np
import torch
from log_files import LogError

import emberstore as es
import emberstore.nn.torch as enn


class Factorization(torch.nn.Module):
    """SVD++: a user is a row of their own, plus the rows of the items that they have rated."""

    def __init__(self, users: es.Table, items: es.Table, history: es.Table) -> None:
        super().__init__()
        self.users, self.items = enn.Embedding(users), enn.Embedding(items)
        self.history = enn.EmbeddingBag(history, mode="sqrtn")

    def forward(self, users: torch.Tensor, ratings: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        rows, columns = at
        user = self.users(users) + self.history(ratings.bool())  # each rating weighs 1
        user, item = user.index_select(0, rows), self.items(columns)
        return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(dim=1)


class Model:
    def __init__(self, *tables: es.Table) -> None:
        self.module = Factorization(*tables)
        self.optimizer = enn.TableOptimizer(self.module)

    def learn(self, known: factorization.Block) -> None:
        users, ratings = tensors(known)
        predictions = self.module(users, ratings, ratings.indices())
        ((predictions - ratings.values()).square().sum() / 2).backward()
        self.optimizer.step()

    @torch.no_grad()
    def predict(self, known: factorization.Block, indices: np.ndarray) -> np.ndarray:
        return self.module(*tensors(known), torch.from_numpy(indices)).numpy()


def tensors(block: factorization.Block) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.sparse.check_sparse_tensor_invariants():
        ratings = torch.sparse_coo_tensor(block.indices, block.values, block.shape)
    return torch.from_numpy(block.users), ratings.coalesce()


def main(arguments: list[str] | None = None) -> None:
    factorization.run(Model, __doc__, arguments)


if __name__ == "__main__":
    try:
        main()
    except (LogError, es.EmberstoreError) as error:
        sys.exit(f"error: {error}")
