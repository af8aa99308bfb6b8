import os

from tests.support import run_python
from torture import full_disk


def test_a_full_disk_in_each_stage_spares_the_last_commit(tmp_path):
    outcomes = full_disk.run(tmp_path, len(full_disk._AIMS) + 1, seed=0)
    assert sum(times for outcome, times in outcomes.items() if "refused" in outcome) >= 5


def test_it_fails_if_a_background_write_fails_in_silence(tmp_path):
    """It also goes the way of those who cannot mount."""
    script = """
        import contextlib, pathlib, sys, emberstore as es
        from emberstore.tiers.disk.families import Families
        from torture import full_disk, trials
        from torture.crashing import mounts
        def in_silence(*arguments, add_run=Families.add_run, **options):
            with contextlib.suppress(es.StorageError):
                return add_run(*arguments, **options)
        Families.add_run, mounts.why_no_tmpfs = in_silence, lambda folder: "not root"
        full_disk._AIMS = ("train",) * 30
        try:
            full_disk.fill_repeatedly(pathlib.Path(sys.argv[1]), 30, 0)
        except trials.Broken as broken:
            print(broken)
    """
    assert "in train" in run_python(script, tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
