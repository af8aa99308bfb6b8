"""Install the last commit in each way that a user might, and use it there.

It needs git and a package index, and `unshare` from util-linux for the read-only install.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

from torture import extras
from torture.trials import require

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [line for name in ("test", "plot") for line in PROJECT["optional-dependencies"][name]]
EXTRAS += [line for line in PROJECT["optional-dependencies"]["remote"] if line.startswith("fsspec")]
# The oldest first.
PYTHONS = re.findall(r"Python :: (3\.\d+)", "\n".join(PROJECT["classifiers"]))

_OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
_SETTINGS = ("PYTHON", "NUMBA_", "XDG_CACHE_HOME", "VIRTUAL_ENV")


def oldest(requirements: Iterable[str]) -> list[str]:
    """Each requirement, pinned to its lower bound."""
    pins = []
    for requirement in requirements:
        bound = re.match(r"([\w.-]+)>=([\d.]+)", requirement)
        require(bound, f"{requirement} has no lower bound")
        pins.append("==".join(bound.groups()))
    return pins


def call(*command: object, cwd: Path | None = None, **variables: str) -> str:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)}
    words = [str(word) for word in command]
    result = subprocess.run(
        words, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    output = result.stdout + result.stderr
    require(result.returncode == 0, f"{' '.join(words)} failed:\n{output[-8000:]}")
    return output


class Environment:
    def __init__(self, python: str, parent: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.python = self.folder / "bin/python"
        call(python, "-m", "venv", self.folder)

    def install(self, *requirements: object) -> None:
        call(self.python, "-m", "pip", "install", "--prefer-binary", *requirements)


class Release:
    """A clone of the last commit, and what is built from it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.clone = folder, folder / "clone"
        call("git", "clone", "--quiet", ROOT, self.clone)

    @cached_property
    def _built(self) -> Path:
        builder = Environment(sys.executable, self.folder)
        builder.install("build")
        # The wheel is built from the sdist, so it lacks whatever that does.
        call(builder.python, "-m", "build", "--outdir", self.folder / "dist", self.clone)
        return self.folder / "dist"

    def requirement(self, source: str) -> str:
        if source == "git":
            # After a name with extras, an older pip takes no URL without a host.
            return f"git+{self.clone.as_uri().replace('file://', 'file://localhost', 1)}"
        (file,) = self._built.glob({"wheel": "*.whl", "sdist": "*.tar.gz"}[source])
        return str(file)

    def use(
        self, environment: Environment, *options: str, via: Sequence[object] = (), **variables: str
    ) -> str:
        program = self.clone / "torture/first_use.py"
        command = [environment.python, "-P", "-Werror", program, self.clone / "README.md"]
        return call(*via, *command, *options, cwd=self._new_folder(), **variables)

    def use_extra(self, environment: Environment, extra: str) -> None:
        program = self.clone / "torture/extras.py"
        call(environment.python, "-P", program, self.clone, extra, cwd=self._new_folder())

    def test_released_files(self, environment: Environment) -> None:
        folder = self._new_folder()
        shutil.copytree(self.clone / "tests", folder / "tests")
        shutil.copy(self.clone / "pyproject.toml", folder)
        tests = "tests/released", "--ignore=tests/released/test_layers.py"  # That needs PyTorch.
        call(environment.python, "-m", "pytest", "-q", *tests, cwd=folder)

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))


def install_and_use(release: Release, python: str, source: str, *, pinned: bool = False) -> None:
    pins = oldest(PROJECT["dependencies"]) if pinned else []
    environment = Environment(python, release.folder)
    environment.install(release.requirement(source), *pins)
    release.use(environment)
    # Only now, or the extras could bring a package that the library forgot to ask for.
    environment.install(*(oldest(EXTRAS) if pinned else EXTRAS), *pins)
    release.use(environment, "--plot")
    release.test_released_files(environment)
    shutil.rmtree(environment.folder)


def install_with_extra(release: Release, python: str, source: str, extra: str) -> None:
    environment, found = Environment(python, release.folder), release.requirement(source)
    url = found if source == "git" else Path(found).as_uri()
    environment.install("--no-compile", f"{PROJECT['name']}[{extra}] @ {url}")
    release.use_extra(environment, extra)
    shutil.rmtree(environment.folder)


def use_read_only(release: Release, python: str, *, cache: bool) -> None:
    """On read-only mounts, since permissions would not stop root."""
    environment, home = Environment(python, release.folder), tempfile.mkdtemp(dir=release.folder)
    environment.install(release.requirement("wheel"))
    script = 'for f in "$1" "$2"; do mount --bind -o ro "$f" "$f" || exit; done; shift 2; exec "$@"'
    via = [*_OWN_MOUNTS, "sh", "-c", script, "sh", environment.folder, home]
    use = partial(release.use, environment, via=via, HOME=home)
    if cache:
        variables = {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=release.folder)}
        use(**variables)
        log = use("--library", NUMBA_DEBUG_CACHE="1", **variables)
        require("data loaded" in log, "a second process loaded no kernel from the user's cache")
        require("data saved" not in log, f"a second process compiled kernels again:\n{log}")
    else:
        use()
    written = [*environment.folder.rglob("*.nbi"), *Path(home).iterdir()]
    require(not written, f"the install was not read-only: {written[:3]}")
    shutil.rmtree(environment.folder)


def version_of(python: str) -> str:
    """Empty for one that is on PATH but does not run, as a version manager's may be."""
    code = "import sys; print('%d.%d' % sys.version_info[:2])"
    return subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.strip()


def can_mount() -> bool:
    command = [*_OWN_MOUNTS, "true"]
    return bool(shutil.which(command[0])) and subprocess.run(command).returncode == 0


def run(folder: Path, pythons: Sequence[str] = (), only: str = "") -> Counter[str]:
    on_path = filter(None, (shutil.which(f"python{version}") for version in PYTHONS))
    found = {version_of(python): python for python in (*on_path, sys.executable, *pythons)}
    first, last = PYTHONS[0], PYTHONS[-1]
    trials: list[tuple[str, str, Callable[[Release, str], None]]] = [
        (version, source, partial(install_and_use, source=source))
        for version in dict.fromkeys([first, last, *map(version_of, pythons)])
        for source in ("wheel", "git")
    ]
    trials += [
        (first, "sdist, oldest versions", partial(install_and_use, source="sdist", pinned=True)),
        (first, "read-only, a user's cache", partial(use_read_only, cache=True)),
        (first, "read-only, no home", partial(use_read_only, cache=False)),
    ]
    trials += [
        (first, f"{source}, extra {extra}", partial(install_with_extra, source=source, extra=extra))
        for extra in (*extras.JOBS, *extras.MANUAL)
        for source in ("wheel", "git")
    ]
    release, outcomes = Release(folder), Counter[str]()
    for version, how, trial in trials:
        name = f"Python {version}, {how}"
        if only not in name:
            continue
        if version not in found:
            outcomes[f"NOT TRIED, for want of that Python (see --python): {name}"] += 1
        elif how.startswith("read-only") and not can_mount():
            outcomes[f"NOT TRIED, for want of a mount namespace: {name}"] += 1
        else:
            trial(release, found[version])
            outcomes[f"works: {name}"] += 1
            print(f"{name} works", file=sys.stderr, flush=True)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", action="append", default=[], help="an interpreter to try; may be repeated"
    )
    parser.add_argument("--only", default="", help='part of the names to try, such as "3.11, git"')
    parser.add_argument("--folder", type=Path, help="where the scratch folder is made")
    arguments = parser.parse_args()
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="torture-", dir=arguments.folder) as folder:
        outcomes = run(Path(folder).absolute(), arguments.python, arguments.only)
    print(f"{outcomes.total()} installs, {time.monotonic() - start:.0f} s", *outcomes, sep="\n  ")
    sys.exit(any(outcome.startswith("NOT TRIED") for outcome in outcomes))


if __name__ == "__main__":
    main()
