import gzip
import re
import shlex
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import pytest

import emberstore as es
from emberstore.tools.cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a framework or several ranks, and run among the tests of those.
RUN_ELSEWHERE = ("distributed.md", "frameworks.md", "migration.md")
# What other packages say of this machine, and of their own use of PyTorch.
NOISE = {
    "converting.md": ["ignore::DeprecationWarning:torch", "ignore:(?s).*fbgemm_gpu"],
    "trainers.md": [
        "ignore::UserWarning:lightning",
        "ignore:.*LeafSpec",
        "ignore:torch.distributed is disabled",
    ],
}


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_python_of(page):
    exec(compile("\n".join(blocks_of(page, "python")), page.name, "exec"), {})


def commands_of(page, program):
    """The arguments of each line of a shell block that calls the program."""
    lines = "".join(blocks_of(page, "(?:sh|console)"))
    found = re.findall(rf"^(?:\$ )?{program} (.*)", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_marks(page):
    """A page that imports other packages is slow."""
    if page.name not in NOISE:
        return page
    return pytest.param(
        page, marks=[pytest.mark.slow, pytest.mark.filterwarnings(*NOISE[page.name])]
    )


@pytest.mark.parametrize(
    "page",
    [with_marks(p) for p in PAGES if blocks_of(p, "python") and p.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_python_on_a_page_runs(page, in_empty_folder):
    run_python_of(page)


def test_the_readme_inspects_what_its_snippet_wrote(in_empty_folder, capsys):
    run_python_of(ROOT / "README.md")
    (line,) = re.findall(r"`emberstore (inspect \S+)`", (ROOT / "README.md").read_text())
    assert main(line.split()) == 0
    assert "items" in capsys.readouterr().out


def test_the_guides_file_opens_the_guides_store(in_empty_folder):
    run_python_of(ROOT / "docs/guide.md")
    (text,) = blocks_of(ROOT / "docs/guide.md", "toml")
    Path("store.toml").write_text(text)
    with es.Store.from_config("store.toml") as store:
        assert len(store["items"]) > 1_000


def test_the_commands_on_the_pages_run(in_empty_folder):
    with es.Store("runs/ctr") as store:
        store.table("items", 2).lookup([1] * 5)
        store.snapshot("snapshots/2")
    Path("glove.6B.100d.txt.gz").write_bytes(gzip.compress(b"cat 0.5 1\ndog 2 3\n"))
    Path("vectors.tsv").write_text("0.5\t1\n2\t3\n")
    Path("metadata.tsv").write_text("cat\ndog\n")
    rows = ("\t".join(str(i * j % 97) for j in range(40)) for i in range(99))
    Path("day_0.tsv").write_text("\n".join(rows))
    commands = [command for page in PAGES for command in commands_of(page, "emberstore")]
    assert len(commands) >= 5
    for command in commands:
        smaller = ["--rows", "2k", "--steps", "4", "--batch", "100"] * (command[0] == "stress")
        smaller += ["--help"] * (command[0] == "serve")  # it would never end; this parses its flags
        assert main(command + smaller) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_targets_extras_and_examples_on_a_page_exist(page):
    text = page.read_text()
    targets = re.findall(r"^([\w%-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for name in re.findall(r"(?:^|`)make ([a-z][\w-]*)", text, re.MULTILINE):
        assert any(fnmatch(name, target.replace("%", "*")) for target in targets), name
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(re.findall(r'"\.\[(\w+)\]"', text)) <= set(project["optional-dependencies"])
    for example in re.findall(r"examples/\w+\.\w+", text):
        assert (ROOT / example).exists()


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


def test_each_error_has_its_advice():
    page = (ROOT / "docs/errors.md").read_text()
    surface = (ROOT / "tests/released/surface.txt").read_text()
    errors = re.findall(r"(\w+(?:Error|Warning)): class", surface)
    assert errors
    assert [name for name in errors if f"{name}`" not in page] == []
