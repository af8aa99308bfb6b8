"""For the tests of what is special to one framework, which run in its process and environment."""

import importlib
import re
import sys

import numpy as np

import emberstore as es
from tests.support import ROOT

ROWS, DIM = 40, 4
START = np.random.default_rng(0).normal(size=(ROWS, DIM)).astype(np.float32)
IDS = np.random.default_rng(1).integers(0, ROWS, (64, 3))
TARGETS = np.random.default_rng(2).normal(size=(64, 1)).astype(np.float32)


def filled(store, name="t", **settings):
    table = store.table(name, DIM, **{"capacity": 4, "optimizer": es.optim.SGD(0.1)} | settings)
    table.assign(np.arange(ROWS), START)
    return table


def matrix(table):
    return table.lookup(np.arange(ROWS), train=False)


def moved(table):
    """The ids whose rows have left their start."""
    return np.flatnonzero((matrix(table) != START).any(axis=1)).tolist()


def run_the_manual(heading):
    page = (ROOT / "docs/frameworks.md").read_text()
    (section,) = [part for part in page.split("\n## ") if part.startswith(heading + "\n")]
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert blocks
    # From a file, since TensorFlow and MindSpore read the source of the functions that they trace.
    with open("manual.py", "w") as file:
        file.write("\n".join(blocks))
    exec(compile("\n".join(blocks), "manual.py", "exec"), names := {"__name__": "manual"})
    return names


def example(name):
    sys.path.insert(0, str(ROOT / "examples"))  # as Python does for a script
    try:
        return importlib.import_module(name).main
    finally:
        sys.path.pop(0)


def figures(line):
    return [float(figure) for figure in re.findall(r"[0-9.]+", line.replace(",", ""))]


def spilled(line):
    rows, cached, _, disk_reads = figures(line)
    return cached < rows / 5 and disk_reads > 100
