import os

from tests.support import run_python
from torture import interrupts


def test_ctrl_c_at_a_random_moment_leaves_a_whole_state(tmp_path):
    assert interrupts.run(tmp_path, 10, seed=0).total() == 10


def test_it_fails_if_changes_are_not_guarded(tmp_path):
    script = """
        import pathlib, sys, time
        from emberstore.cache import kernels
        from emberstore.tiers.runtime import Change
        from torture import interrupts, trials
        Change.__enter__ = Change.__exit__ = lambda *_: None
        # Most of the call is then spent between adding rows and filling them in.
        kernels.overwrite = lambda *given, real=kernels.overwrite: (time.sleep(0.05), real(*given))
        interrupts.KINDS, interrupts._HELD_DOWN = ["assign"], 0
        try:
            interrupts.interrupt_repeatedly(pathlib.Path(sys.argv[1]), 200, 0)
        except trials.Broken as broken:
            print(broken)
    """
    assert "assign: found" in run_python(
        script, tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
