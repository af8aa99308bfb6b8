"""What docs/architecture.md says of the code is true."""

import ast
import dataclasses
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import emberstore as es
from emberstore.format.manifest import TableState
from tests.support import ROOT

PACKAGE = Path(es.__file__).parent
PAGE = (ROOT / "docs/architecture.md").read_text()


def sources(*folders):
    for folder in folders:
        for path in (PACKAGE / folder).rglob("*.py"):
            yield path.relative_to(PACKAGE).as_posix(), ast.parse(path.read_text())


def files_crossed(call):
    found = set()

    def note(frame, event, _):
        if event == "call" and (path := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            found.add(path.relative_to(PACKAGE).as_posix())

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return found


def files_named_under(heading):
    section = PAGE.split(f"### {heading}\n")[1].split("\n#")[0]
    return set(re.findall(r"`([\w/]+\.py)`", section))


def test_the_page_names_the_files_that_a_lookup_and_a_miss_cross(path):
    store = es.Store(path, threads=1)  # a helper could take all of the read, and is not traced
    table, ids = store.table("t", 8, capacity=100, optimizer=es.optim.Adagrad()), np.arange(100)
    for start in range(0, 1000, 100):
        table.lookup(ids + start)
    store.commit()
    for start in range(0, 700, 100):  # until every kernel is loaded and the policy has a forecast
        table.lookup(ids + start)
    miss = files_crossed(lambda: table.lookup(ids + 700))
    hit = files_crossed(lambda: table.lookup(ids + 700))
    store.close(commit=False)
    assert hit == files_named_under("A cached lookup")
    assert miss == hit | files_named_under("A miss")
    assert len(miss) <= 20


def test_the_files_and_methods_that_the_page_names_exist():
    for name in set(re.findall(r"`([\w/]+\.py)`", PAGE)):
        assert (PACKAGE / name).exists() or (ROOT / name).exists(), name
    members = {}
    for _, tree in sources("."):
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                text = ast.unparse(node)
                members.setdefault(node.name, set()).update(
                    re.findall(r"(?:def |self\.)(\w+)", text)
                )
    for owner, member in set(re.findall(r"`([A-Z]\w+)\.(\w+)", PAGE)):
        assert member in members[owner], (owner, member)


def test_only_the_residency_writes_a_tables_state():
    fields = {field.name for field in dataclasses.fields(TableState)}
    writers = {
        name
        for name, tree in sources(".")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in fields
        and ast.unparse(node.value).endswith("state")
    }
    assert writers == {"tiers/residency.py"}


def test_no_class_name_is_used_twice_in_the_core():
    names = Counter(
        node.name.lstrip("_")
        for name, tree in sources(
            "_base", "_rules", "cache", "format", "tiers", "store", "distributed"
        )
        if not name.startswith("format/exchange")
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
