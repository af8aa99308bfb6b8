"""Factorize ratings in JAX. Rows are looked up outside `jit`, and their gradients handed back."""

import sys

import factorization
import jax
import jax.numpy as jnp
import numpy as np
from log_files import LogError

import emberstore as es


def stars(users: jax.Array, items: jax.Array, rows: jax.Array) -> jax.Array:
    """A row is a bias, then the factors. `rows` has the user of each of the items."""
    users = users[rows]
    return users[:, 0] + items[:, 0] + jnp.sum(users[:, 1:] * items[:, 1:], axis=1)


@jax.jit
def gradients(users: jax.Array, items: jax.Array, rows: jax.Array, targets: jax.Array) -> tuple:
    """Targets of NaN only fill the batch."""

    def loss(users: jax.Array, items: jax.Array) -> jax.Array:
        errors = stars(users, items, rows) - jnp.nan_to_num(targets)
        return jnp.sum(jnp.where(jnp.isnan(targets), 0, errors) ** 2) / 2

    return jax.grad(loss, argnums=(0, 1))(users, items)


def padded(array: np.ndarray, value: float = 0) -> np.ndarray:
    """`jit` compiles anew for each shape, so lengths are rounded up to a power of two."""
    more = (1 << (len(array) - 1).bit_length()) - len(array)
    return np.pad(array, [(0, more)] + [(0, 0)] * (array.ndim - 1), constant_values=value)


class Model:
    """SVD++: a user is a row of their own, plus the rows of the items that they have rated."""

    def __init__(self, users: es.Table, items: es.Table, history: es.Table) -> None:
        self.store = users.store
        self.names = users.name, items.name, history.name

    def learn(self, known: factorization.Block) -> None:
        ids = self.ids(known, known.indices)
        users, items, history = self.store.lookup(ids).values()
        rows, targets = padded(known.indices[0]), padded(known.values, np.nan)
        of_users, of_items = gradients(padded(users + history), padded(items), rows, targets)
        of_users, of_items = np.asarray(of_users)[: len(users)], np.asarray(of_items)[: len(items)]
        grads = zip(ids.values(), (of_users, of_items, of_users), strict=True)
        self.store.update(dict(zip(ids, grads, strict=True)))

    def predict(self, known: factorization.Block, indices: np.ndarray) -> np.ndarray:
        users, items, history = self.store.lookup(self.ids(known, indices), train=False).values()
        found = jax.jit(stars)(padded(users + history), padded(items), padded(indices[0]))
        return np.asarray(found)[: len(items)]

    def ids(self, known: factorization.Block, at: np.ndarray) -> dict:
        """Ids stay in NumPy, since JAX would cut them to 32 bits."""
        rows, columns = known.indices
        rated = es.Bags(columns, rows.searchsorted(np.arange(len(known.users) + 1)), "sqrtn")
        return dict(zip(self.names, (known.users, at[1], rated), strict=True))


def main(arguments: list[str] | None = None) -> None:
    factorization.run(Model, __doc__, arguments)


if __name__ == "__main__":
    try:
        main()
    except (LogError, es.EmberstoreError) as error:
        sys.exit(f"error: {error}")
