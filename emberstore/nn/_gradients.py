"""Gradient arithmetic: concatenating gradients, summing by id, and differentiating bag weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import Floats, Ints
from emberstore.nn._request import IdRequest


class Gradient(NamedTuple):
    request: IdRequest
    values: Floats  # a contiguous row for each vector of the request's result

    @property
    def nbytes(self) -> int:
        (ids, _, offsets, weights, _, order, _, _), values = self
        total = ids.nbytes + values.nbytes
        for array in (offsets, weights, order):
            total += 0 if array is None else array.nbytes
        return total


def as_update(gradient: Gradient | None) -> tuple[Any, Floats] | None:
    """The pair that `Store.update` takes for a table. None stays None."""
    return gradient and (gradient.request.for_store(), gradient.values)


def joined(gradients: Sequence[Gradient], padding_id: int | None) -> Gradient:
    """Concatenate gradients for a single update."""
    requests = [gradient.request for gradient in gradients]
    if len({request.mode for request in requests}) > 1:
        requests = [_as_sums(request, padding_id) for request in requests]
    return Gradient(IdRequest.joined(requests), np.concatenate([g.values for g in gradients]))


def summed(gradients: Sequence[Gradient], padding_id: int | None) -> Gradient:
    """Sum gradients into new arrays, with one row for each distinct id other than padding."""
    every_id = np.concatenate([gradient.request.ids for gradient in gradients])
    ids, groups = np.unique(every_id, return_inverse=True)
    totals = np.zeros((len(ids), gradients[0].values.shape[1]), gradients[0].values.dtype)
    start = 0
    for request, values in gradients:
        with np.errstate(over="ignore"):
            factors = _as_sums(request, padding_id).weights_or_ones.astype(totals.dtype)
        _add(totals, groups[start : start + len(factors)], values, request.bag_numbers, factors)
        start += len(factors)
    if padding_id is not None and padding_id in ids:
        ids, totals = ids[ids != padding_id], totals[ids != padding_id]
    return Gradient(IdRequest(ids, ids.shape), totals)


def for_weights(gradient: Gradient, vectors: Floats, padding_id: int | None) -> Floats:
    """The gradient of each entry's weight, in the caller's order, given each entry's vector."""
    products = np.empty(len(vectors))
    _dot(products, vectors, gradient.values, gradient.request.bag_numbers)
    return from_products(gradient.request, products, padding_id, vectors.dtype)


def from_products(
    request: IdRequest, result: Floats, padding_id: int | None, dtype: np.dtype[Any]
) -> Floats:
    """As `for_weights`, given the product of each entry's vector with its bag's gradient."""
    if request.mode != "sum":
        bags = request.bag_numbers
        # A weight is also in its bag's divisor d: (g·v - g·pooled * d') / d.
        weights, inverses = request.weights_or_ones, _inverse_divisors(request, padding_id)
        with np.errstate(invalid="ignore", over="ignore"):  # A scaled loss may overflow.
            along_pooled = np.bincount(bags, result * weights * inverses, request.size)[bags]
            slopes = 1.0 if request.mode == "mean" else weights * inverses
            result = (result - along_pooled * slopes) * inverses
    if request.order is not None:
        result[request.order] = result.copy()
    with np.errstate(over="ignore"):
        return result.astype(dtype)


def _as_sums(request: IdRequest, padding_id: int | None) -> IdRequest:
    if request.mode == "sum":
        return request
    weights = request.weights_or_ones * _inverse_divisors(request, padding_id)
    return request._replace(weights=weights, mode="sum")


def _inverse_divisors(request: IdRequest, padding_id: int | None) -> Floats:
    """For each entry, one over its bag's divisor; 0 for padding, and where the divisor is 0."""
    counted = np.ones(len(request.ids), bool) if padding_id is None else request.ids != padding_id
    weights, bags = request.weights_or_ones * counted, request.bag_numbers
    if request.mode == "mean":
        divisors = np.bincount(bags, weights, request.size)[bags]
    else:
        divisors = np.sqrt(np.bincount(bags, weights * weights, request.size))[bags]
    inverses: Floats = np.zeros(len(bags))
    np.divide(1.0, divisors, out=inverses, where=counted & (divisors != 0))
    return inverses


@kernel
def _add(totals: Floats, groups: Ints, values: Floats, bags: Ints, factors: Floats) -> None:
    for i in range(len(groups)):
        total, value, factor = totals[groups[i]], values[bags[i]], factors[i]
        for j in range(len(total)):
            total[j] += factor * value[j]


@kernel
def _dot(products: Floats, vectors: Floats, values: Floats, bags: Ints) -> None:
    for i in range(len(products)):
        vector, value, total = vectors[i], values[bags[i]], 0.0
        for j in range(len(vector)):
            total += vector[j] * value[j]
        products[i] = total
