"""Paddle for the contract suite. See torch.py for what each name means."""

import warnings

import numpy as np

with warnings.catch_warnings(action="ignore"):  # it asks for ccache, for one
    import paddle

import emberstore.nn.paddle as nn  # noqa: F401

no_grad, tanh, total = paddle.no_grad, paddle.tanh, paddle.sum


def tensor(array):
    return paddle.to_tensor(np.asarray(array))


def variable(array):
    return paddle.to_tensor(np.asarray(array), stop_gradient=False)


def assign(variable, array):
    variable.set_value(array)


def numpy(tensor):
    return tensor.numpy()


def model(*layers):
    return paddle.nn.Sequential(paddle.nn.LayerList(layers))


def dense_embedding(matrix):
    layer = paddle.nn.Embedding(*matrix.shape)
    layer.weight.set_value(matrix)
    return layer, layer.weight


def call(layer, ids, *, training=True, **options):
    layer.train() if training else layer.eval()
    return layer(ids, **options)


def freeze(layer):
    for parameter in layer.parameters():
        parameter.trainable = False


def backward(loss_of, variables=()):
    for each in variables:
        each.clear_gradient(False)
    loss = loss_of()
    loss.backward()
    return loss.item(), [numpy(each.grad) for each in variables]


def padded(layer, ids, weights):
    return layer(tensor(ids), weights=weights)


def _offsets(layer, ids, offsets, weights):
    return layer(tensor(ids), tensor(offsets), weights)


def _coo(layer, ids, offsets, weights):
    rows = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    values = paddle.ones([len(ids)]) if weights is None else weights
    indices, shape = tensor([rows, ids]).flip(1), [len(offsets) - 1, 1000]
    return layer(
        paddle.sparse.sparse_coo_tensor(
            indices, values.flip(0), shape, stop_gradient=weights is None
        )
    )


def _csr(layer, ids, offsets, weights):
    values = paddle.ones([len(ids)]) if weights is None else weights.detach()
    matrix = paddle.sparse.sparse_csr_tensor(
        tensor(offsets),
        tensor(ids),
        values,
        [len(offsets) - 1, 1000],
        stop_gradient=weights is None,
    )
    result = layer(matrix)
    if weights is not None:  # a CSR matrix is a leaf, so its gradient is passed on by hand

        def pass_on():
            weights.grad = matrix.grad.values()

        matrix._register_backward_hook(pass_on)
    return result


BAG_FORMS = {"offsets": _offsets, "coo": _coo, "csr": _csr}

WARNINGS = []
