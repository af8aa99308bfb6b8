"""A user's first day with the library and the command, in an empty folder.

    python first_use.py README.md [--library | --plot]

It imports nothing from the checkout, so that it can run where only the package is installed.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import emberstore as es

IDS = np.arange(5_000) * 7919 - 2**40


def descend(vector, grad, steps, lr):
    steps[0] += 1
    for j in range(len(vector)):
        vector[j] -= lr * steps[0] * grad[j]


def train() -> None:
    """Spill, commit, reopen, snapshot and restore, with a rule of the user's own."""
    rule = es.optim.Custom(descend, lr=0.5, state={"steps": 1})
    for step in (1, 2):
        with es.Store("store") as store:
            table = store.table(
                "t", 4, capacity=100, initializer=es.init.Constant(0), optimizer=rule
            )
            for batch in es.prefetched(np.split(IDS, 10), lambda batch, t=table: {t: batch}):
                table.update(batch, np.ones_like(table.lookup(batch)) * (batch[:, None] % 8))
            assert table.stats().disk_writes
            store.snapshot(f"snapshots/{step}", base="snapshots/1" if step == 2 else None)
            store.commit(step=step)
    with es.Store("copy") as store:
        store.restore("snapshots/2")
    for path in ("store", "copy"):
        with es.Store(path, read_only=True) as store:
            assert (store["t"].lookup(IDS) == -1.5 * (IDS[:, None] % 8)).all()


def command(line: str, status: int = 0) -> str:
    program = Path(sys.executable).with_name("emberstore")
    result = subprocess.run([program, *line.split()], capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == status, output
    assert "Warning" not in output, output
    return output


def use_the_command() -> None:
    assert es.__version__ in command("--version")
    assert "--min-count" in command("export --help")
    assert "See --help" in command("inspect", status=2)
    assert command("verify nowhere", status=1).startswith("error: ")
    assert "5,000" in command("inspect store")
    assert "is whole" in command("verify store")
    command("merge snapshots/2 merged")
    command("export merged rows.csv")
    command("import rows.csv imported --table t")
    command("export imported rows.parquet")
    rows = pq.read_table("rows.parquet").to_pydict()
    assert rows == {"id": IDS.tolist(), "vector": [[-1.5 * (i % 8)] * 4 for i in IDS]}


def measure(plot: str = "") -> None:
    np.save("trace.npy", IDS % 300)
    assert "300 distinct ids" in command(f"plan trace.npy --batch 50 {plot}")
    assert "right: all 2,000 rows" in command(f"stress --rows 2k --steps 4 --batch 100 {plot}")


def main(readme: str, *options: str) -> None:
    if "--plot" in options:
        measure("--plot run.png --force")
        assert Path("run.png").read_bytes().startswith(b"\x89PNG")
        return
    for snippet in re.findall(r"```python\n(.*?)```", Path(readme).read_text("utf-8"), re.DOTALL):
        if "import torch" not in snippet:  # These environments have only the library.
            exec(snippet, {})
    train()
    if "--library" not in options:
        use_the_command()
        measure()


if __name__ == "__main__":
    main(*sys.argv[1:])
