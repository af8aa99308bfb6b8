import contextlib
import shutil

import pytest

from emberstore.store import commits
from emberstore.tiers.disk import Checkpoint
from emberstore.tiers.disk.catalog import Catalog
from emberstore.tiers.disk.sst.file import SstFile, Unreadable
from emberstore.tiers.store_folder import StoreFolder
from torture import damage
from torture.damaging import harms
from torture.damaging.uses import USES
from torture.trials import Broken


def test_a_sample_of_harms_gives_right_answers_or_corruption_errors(tmp_path):
    outcomes = damage.run(tmp_path, 2 * len(USES), seed=0)
    assert outcomes.total() == 2 * len(USES)
    assert {name.split(": ")[-1] for name in outcomes} == {"right answers", "CorruptionError"}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return damage.Bench(tmp_path_factory.mktemp("bench"))


def flipping(region):
    def flip(folder):
        file = max(folder.glob("commits/*3/db/*.sst"), key=lambda file: file.stat().st_size)
        at = harms.regions_of(file)[region][1].start
        harms.overwrite(file, harms.flipped(file.read_bytes(), at), in_place=True)
        return harms.Harm("SST", region, (file,))

    return flip


def remove_manifest(folder):
    (file := folder / "commits/000000000003/manifest.msgpack").unlink()
    return harms.Harm("manifest", "removed", (file,))


def tidy_up_first(folder, number, read_commit=StoreFolder.read_commit):
    shutil.rmtree(folder.commit_folder(number))
    return read_commit(folder, number)


def search_in_silence(*arguments, search=Catalog._search):
    with contextlib.suppress(Unreadable):
        search(*arguments)


def no_harm(folder):
    return harms.Harm("nothing", "nothing", ())


@pytest.mark.parametrize(
    ("use", "harm", "fault", "complaint"),
    [
        ("reader", flipping("data"), (Catalog, "_search", search_in_silence), "wrong answer"),
        ("reader", flipping("data"), (SstFile, "check_all_blocks", None), "TypeError"),
        ("writer", remove_manifest, (StoreFolder, "read_commit", tidy_up_first), "changed some"),
        ("expiry", no_harm, (commits, "commit", lambda *_: None), "reopens in a wrong state"),
        (
            "verify",
            flipping("time block"),  # Only this check reads it, while an open tries the filters.
            (Checkpoint, "damaged_files", lambda *_: ()),
            "verify found nothing",
        ),
    ],
)
def test_each_check_can_fail(bench, monkeypatch, use, harm, fault, complaint):
    use = next(each for each in USES if each.name == use)
    bench.attempt(use, 0, harm)
    monkeypatch.setattr(*fault)
    with pytest.raises(Broken, match=complaint):
        bench.attempt(use, 0, harm)
