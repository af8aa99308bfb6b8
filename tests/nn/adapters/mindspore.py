"""MindSpore for the contract suite. See torch.py for what each name means."""

import types
import warnings
import weakref

import numpy as np

with warnings.catch_warnings(action="ignore"):  # of its own deprecated parts
    import mindspore as ms

import emberstore.nn.mindspore as ems

no_grad, tanh, total = ms._no_grad, ms.ops.tanh, ms.ops.sum

# A gradient function is told its parameters first, so `backward` has to know of every layer.
_LAYERS = weakref.WeakSet()


def _noted(kind):
    def make(*arguments, **options):
        _LAYERS.add(layer := kind(*arguments, **options))
        return layer

    return make


nn = types.SimpleNamespace(
    Embedding=_noted(ems.Embedding),
    EmbeddingBag=_noted(ems.EmbeddingBag),
    TableOptimizer=ems.TableOptimizer,
)


def tensor(array):
    return ms.Tensor(np.asarray(array))


def variable(array):
    return ms.Parameter(tensor(array), name="variable")


def assign(variable, array):
    variable.set_data(tensor(array))


def numpy(tensor):
    return tensor.asnumpy()


def model(*layers):
    return ms.nn.SequentialCell([ms.nn.SequentialCell(list(layers))])


def dense_embedding(matrix):
    layer = ms.nn.Embedding(*matrix.shape, embedding_table=tensor(matrix.copy()))
    return layer, layer.embedding_table


def call(layer, *inputs, training=True, **options):
    return layer.set_train(training)(*inputs, **options)


def freeze(layer):
    for parameter in layer.get_parameters():
        parameter.requires_grad = False


def backward(loss_of, variables=()):
    anchors = [layer.anchor for layer in _LAYERS if layer.anchor.requires_grad]
    loss, grads = ms.value_and_grad(loss_of, None, [*variables, *anchors])()
    return loss.item(), [numpy(grad) for grad in grads[: len(variables)]]


def padded(layer, ids, weights):
    return call(layer, tensor(ids), None, weights)


def _offsets(layer, ids, offsets, weights):
    return call(layer, tensor(ids), tensor(offsets), weights)


def _coo(layer, ids, offsets, weights):
    rows = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    values = ms.ops.ones(len(ids)) if weights is None else weights
    indices = tensor(np.stack([rows, ids], axis=1)[::-1].copy())
    return call(layer, ms.COOTensor(indices, values.flip((0,)), (len(offsets) - 1, 1000)))


def _csr(layer, ids, offsets, weights):
    values = ms.ops.ones(len(ids)) if weights is None else weights * 1
    return call(layer, ms.CSRTensor(tensor(offsets), tensor(ids), values, (len(offsets) - 1, 1000)))


BAG_FORMS = {"offsets": _offsets, "coo": _coo, "csr": _csr}

WARNINGS = []
