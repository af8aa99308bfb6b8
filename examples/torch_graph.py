"""A two-layer graph convolution in PyTorch over a CSR adjacency, with node vectors in a table."""

import sys

import graph
import numpy as np
import torch

import emberstore as es
import emberstore.nn.torch as enn


class GraphConvolution(torch.nn.Module):
    def __init__(self, nodes: es.Table, classes: int) -> None:
        super().__init__()
        self.nodes = enn.EmbeddingBag(nodes, mode="sum")  # a sparse matrix times the table
        self.hidden = torch.nn.Linear(nodes.dim, 32, bias=False)
        self.output = torch.nn.Linear(32, classes)

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return self.output(second @ self.hidden(self.nodes(first)).relu())


class Model:
    def __init__(self, nodes: es.Table, classes: int) -> None:
        torch.manual_seed(0)
        self.module = GraphConvolution(nodes, classes)
        self.dense = torch.optim.Adam(self.module.parameters(), lr=0.01)
        self.tables = enn.TableOptimizer(self.module)

    def learn(self, batch: graph.Batch) -> None:
        scores = self.module(tensor(batch.first), tensor(batch.second))
        self.module.zero_grad()
        torch.nn.functional.cross_entropy(scores, torch.from_numpy(batch.labels)).backward()
        self.dense.step()
        self.tables.step()

    @torch.no_grad()
    def predict(self, batch: graph.Batch) -> np.ndarray:
        return self.module(tensor(batch.first), tensor(batch.second)).numpy()


def tensor(matrix: graph.Csr) -> torch.Tensor:
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_csr_tensor(*matrix)


def main(arguments: list[str] | None = None) -> None:
    graph.run(Model, __doc__, arguments)


if __name__ == "__main__":
    try:
        main()
    except es.EmberstoreError as error:
        sys.exit(f"error: {error}")
