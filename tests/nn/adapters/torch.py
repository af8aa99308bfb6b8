"""PyTorch for the contract suite. Every adapter has these names.

EMBERSTORE_DEVICE=cuda puts the ids, and so the vectors, on a GPU.
"""

import os

import numpy as np
import torch

import emberstore.nn.torch as nn  # noqa: F401

no_grad, tanh, total = torch.no_grad, torch.tanh, torch.sum


def tensor(array):
    return torch.tensor(np.asarray(array), device=os.environ.get("EMBERSTORE_DEVICE", "cpu"))


def variable(array):
    """A tensor that `backward` can be asked about."""
    return tensor(array).requires_grad_()


def assign(variable, array):
    variable.data.copy_(tensor(array))


def numpy(tensor):
    return tensor.numpy(force=True)


def model(*layers):
    """A model that has these layers somewhere inside it."""
    return torch.nn.Sequential(torch.nn.ModuleList(layers))


def dense_embedding(matrix):
    """The framework's own layer, and its variable."""
    layer = torch.nn.Embedding.from_pretrained(tensor(matrix), freeze=False)
    return layer, layer.weight


def call(layer, ids, *, training=True, **options):
    return layer.train(training)(ids, **options)


def freeze(layer):
    layer.requires_grad_(False)


def backward(loss_of, variables=()):
    """Run a forward and a backward pass. Returns the loss, and each variable's dense gradient."""
    for each in variables:
        each.grad = None
    loss = loss_of()
    loss.backward()
    return loss.item(), [numpy(each.grad) for each in variables]


def padded(layer, ids, weights):
    """A training call on 2-D ids, with weights of their shape or None."""
    return layer(tensor(ids), per_sample_weights=weights)


def _offsets(layer, ids, offsets, weights):
    return layer(tensor(ids), tensor(offsets[:-1]), weights)


def _nested(layer, ids, offsets, weights):
    def nest(values):
        return torch.nested.nested_tensor_from_jagged(values, tensor(offsets))

    return layer(nest(tensor(ids)), per_sample_weights=None if weights is None else nest(weights))


def _coo(layer, ids, offsets, weights):
    rows = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    values = tensor(np.ones(len(ids), np.float32)) if weights is None else weights
    size = len(offsets) - 1, 1000
    matrix = torch.sparse_coo_tensor(
        tensor([rows, ids]).flip(1), values.flip(0), size, check_invariants=True
    )
    return layer(matrix)


def _csr(layer, ids, offsets, weights):
    values = tensor(np.ones(len(ids), np.float32)) if weights is None else weights
    size = len(offsets) - 1, 1000
    return layer(
        torch.sparse_csr_tensor(tensor(offsets), tensor(ids), values, size, check_invariants=True)
    )


# Training calls on flat NumPy ids, offsets from 0 to their number, and a flat variable or None.
# The ids are below 1000, and rise within each bag.
BAG_FORMS = {"offsets": _offsets, "nested": _nested, "coo": _coo, "csr": _csr}

# Warnings of the framework's own, as pytest's filters.
WARNINGS = ["ignore:Sparse CSR tensor support is in beta", "ignore:Sparse invariant checks"]
