"""A two-layer graph convolution in Paddle over a CSR adjacency, with node vectors in a table."""

import sys

import graph
import numpy as np
import paddle
from paddle import Tensor

import emberstore as es
import emberstore.nn.paddle as enn


class GraphConvolution(paddle.nn.Layer):
    def __init__(self, nodes: es.Table, classes: int) -> None:
        super().__init__()
        self.nodes = enn.EmbeddingBag(nodes, mode="sum")  # a sparse matrix times the table
        self.hidden = paddle.nn.Linear(nodes.dim, 32, bias_attr=False)
        self.output = paddle.nn.Linear(32, classes)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        hidden = paddle.nn.functional.relu(self.hidden(self.nodes(first)))
        # Dense, since paddle.sparse.matmul has no kernel for the CPU. It is only batch-sized.
        return self.output(second.to_dense() @ hidden)


class Model:
    def __init__(self, nodes: es.Table, classes: int) -> None:
        paddle.seed(0)
        self.layer = GraphConvolution(nodes, classes)
        self.dense = paddle.optimizer.Adam(0.01, parameters=self.layer.parameters())
        self.tables = enn.TableOptimizer(self.layer)

    def learn(self, batch: graph.Batch) -> None:
        scores = self.layer(tensor(batch.first), tensor(batch.second))
        paddle.nn.functional.cross_entropy(scores, paddle.to_tensor(batch.labels)).backward()
        self.dense.step()
        self.tables.step()
        self.dense.clear_grad()

    @paddle.no_grad()
    def predict(self, batch: graph.Batch) -> np.ndarray:
        return self.layer(tensor(batch.first), tensor(batch.second)).numpy()


def tensor(matrix: graph.Csr) -> Tensor:
    return paddle.sparse.sparse_csr_tensor(*matrix)


def main(arguments: list[str] | None = None) -> None:
    graph.run(Model, __doc__, arguments)


if __name__ == "__main__":
    try:
        main()
    except es.EmberstoreError as error:
        sys.exit(f"error: {error}")
