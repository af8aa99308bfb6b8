"""For the fronts' tests, which run in their framework's process and environment."""

import os
import re
import subprocess
import sys

from tests.nn.only.support import figures, spilled
from tests.support import ROOT


def run_script(*arguments, cwd=ROOT, **environment):
    """The lines that a new Python process prints, by their labels."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(re.findall(r"^(\S.*?)  +(.*)$", done.stdout, re.MULTILINE))


def check_whole_program(script, folder, *options, **environment):
    trained, loaded = (
        run_script(f"examples/{script}", action, folder, *options, **environment)
        for action in ("train", "predict")
    )
    first, last = figures(trained["Loss"])
    assert last < first / 2
    assert float(loaded["Held-out AUC"]) > 0.9
    assert loaded["Predictions"] == trained["Predictions"]
    assert spilled(trained["Features"])
    assert spilled(loaded["Features"])


def manual(heading):
    sections = (ROOT / "docs/migration.md").read_text().split("\n## ")
    (section,) = [part for part in sections if part.startswith(heading + "\n")]
    return dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))
