"""The calls that wrote the released files, for a store and for the plain model alike.

The files never change, so neither may these calls.
"""

import numpy as np

import emberstore as es
from tests.model import ModelTable
from tests.support import EDGE_IDS

_COMMON = {"initializer": es.init.Uniform(-1, 1), "capacity": 8}
TABLES = {
    "items": _COMMON
    | {
        "dim": 4,
        "dtype": "float32",
        "optimizer": es.optim.Adam(lr=0.05),
        "admission": es.admit.MinCount(2),
        "padding_id": 7,
        "max_cold_secs": 150,
    },
    "Wide.64": _COMMON
    | {
        "dim": 3,
        "dtype": "float64",
        "optimizer": es.optim.Adagrad(lr=0.25),
        "admission": es.admit.Probability(0.5),
        "padding_id": None,
        "max_cold_secs": None,
    },
}
WORDS = {"cat": [0.5, 1.0], "café": [2.0, -3.0], "猫": [4.0, 0.125]}
EXTRA = {"offset": 2**40, "dense": b"\x00\xff", "losses": [0.5, None, True], "name": "é"}


def momentum(vector, grad, velocity, lr, beta):
    for j in range(len(vector)):
        velocity[j] = beta * velocity[j] + grad[j]
        vector[j] -= lr * velocity[j]


# The other rules, with no default left, and their state after one gradient of (3, 4) at (1, 2).
OTHER_RULES = {
    "sgd": (
        {"optimizer": es.optim.SGD(0.5, weight_decay=0.25), "admission": es.admit.Never()},
        {},
    ),
    "rowwise": (
        {
            "optimizer": es.optim.RowwiseAdagrad(
                0.5, 1e-3, lr_decay=0.125, weight_decay=1, initial_accumulator_value=2
            ),
            "initializer": es.init.Normal(1, 2),
            "seed": -5,
        },
        {"sum": [28]},
    ),
    "adamw": (
        {
            "optimizer": es.optim.AdamW(0.5, (0.5, 0.75), 1e-3, 0.25),
            "initializer": es.init.TruncatedNormal(1, 2),
            "demote_after_secs": 60,
        },
        {"exp_avg": [1.5, 2], "exp_avg_sq": [2.25, 4]},
    ),
    "ftrl": (
        {"optimizer": es.optim.Ftrl(0.5, 2, 0.25, 4), "initializer": es.init.Constant(3)},
        {"z": [-3, -12], "n": [9, 16]},
    ),
}


# These need version 2 of the formats.
NARROW_TABLES = {
    "half": TABLES["items"] | {"dim": 11, "dtype": "float16", "state_dtype": "bfloat16"},
    "brain": TABLES["Wide.64"] | {"dtype": "bfloat16"},
}
RULES_OF_VERSION_2 = {
    "momentum": (es.optim.SGD(0.5, momentum=0.25), {"momentum_buffer": [3, 4]}),
    "rowwise": (
        es.optim.RowwiseAdam(0.5, (0.5, 0.75)),
        {"exp_avg": [1.5, 2], "exp_avg_sq": [3.125]},
    ),
}


def custom_rule():
    return es.optim.Custom(momentum, lr=0.5, state={"velocity": "dim"}, params={"beta": 0.5})


def time_of(step):
    return 1_700_000_000 + 100 * step


def play(step, table, *now, idle=False):
    """One step. The model takes the time as an argument. An `idle` rank brings no ids."""
    ids = [*EDGE_IDS, *range(5 * step, 5 * step + 30), *range(5 * step, 5 * step + 30, 3)]
    assigned, deleted = [1000 + step], [5 * step - 5, 5 * step + 3, 998 + step]
    if idle:
        ids = assigned = deleted = []
    grads = (np.arange(len(ids) * table.dim).reshape(-1, table.dim) * step % 17 - 8) / 8
    table.lookup(ids, *now)
    table.update(ids, grads, *now)
    table.assign(assigned, grads[: len(assigned)], *now)
    table.delete(deleted)
    table.evict(*now)


def model_after(steps, name):
    model = ModelTable(name, **(TABLES | NARROW_TABLES)[name])
    for step in range(1, steps + 1):
        play(step, model, time_of(step))
    return model
