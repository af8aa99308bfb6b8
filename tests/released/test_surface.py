import re
import subprocess
import sys

import pytest

from tests.released.surface import PINNED
from tests.support import ROOT


def parameters(line):
    """The name, those that may be given by place, and those that need a keyword."""
    name, _, inside = line.removesuffix(")").partition("(")
    placed, *named = re.split(r"(?:^|, )\*, ", inside)
    return name, re.findall(r"[^, ][^,]*", placed), {*re.findall(r"[^, ][^,]*", "".join(named))}


def keeps(found, pinned):
    """Whether every call of the pinned signature is also one of the signature that is found."""
    if not (found.endswith(")") and pinned.endswith(")")):
        return found == pinned
    (name, placed, named), (old_name, old_placed, old_named) = map(parameters, (found, pinned))
    only_gains = (name, placed) == (old_name, old_placed) and named >= old_named
    return only_gains and all("=" in parameter for parameter in named - old_named)


@pytest.mark.parametrize(
    ("found", "kept"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, *, d=3, c=2)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_gain_optional_keywords(found, kept):
    assert keeps(found, "f(a, b=1, *, c=2)") == kept


def test_the_public_names_and_signatures_are_the_pinned_ones():
    command = [sys.executable, "-m", "tests.released.surface"]
    found = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    pinned = PINNED.read_text().splitlines()
    gone = [old for old in {*pinned} - {*found} if not any(keeps(line, old) for line in found)]
    assert not gone, "programs rely on these; a signature may only gain optional arguments"
    new = [line for line in found if line not in pinned]
    assert not new, "make these private, or promise them for ever: see surface.py"
