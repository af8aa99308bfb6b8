"""Adagrad as a user would write it, in Python and in C."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

import emberstore as es


def adagrad(vector, grad, sum, lr, eps):
    for j in range(len(vector)):
        sum[j] += grad[j] * grad[j]
        vector[j] -= lr * grad[j] / (np.sqrt(sum[j]) + eps)


def build_in_c(folder: Path):
    source, library = Path(__file__).with_name("adagrad.c"), folder / "adagrad.so"
    flags = ["-O3", "-fno-math-errno", "-ffp-contract=off", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library)).adagrad


def as_rule(function, lr: float) -> es.optim.Custom:
    return es.optim.Custom(function, lr=lr, state={"sum": "dim"}, params={"eps": 1e-10})
