import re

import pytest

import emberstore as es
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/guide.md",
        "docs/snapshots.md",
        "docs/command.md",
        "docs/custom-rules.md",
        "docs/capacity.md",
        "docs/pytorch.md",
        "docs/serving.md",
    ],
)
def test_the_python_on_a_page_runs(name, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / target).read_text(errors="replace")  # it may be a picture
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    public = {*es.__all__, *dir(es.Store), *dir(es.Table), *es.TableStats.__annotations__}
    assert {name for name in public - words if not name.startswith("_")} == set()
