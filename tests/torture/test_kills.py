import os

import pytest

from tests.support import run_python
from torture import kills
from torture.crashing.sniper import stages_for


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_kill_in_each_stage_leaves_exactly_a_commit(tmp_path, world_size):
    count = len(stages_for(world_size))
    outcomes = kills.on_ranks(tmp_path, count, 0, world_size)
    assert outcomes.total() == count
    assert len(outcomes) > 1


def test_the_audit_notices_each_kind_of_fault(tmp_path):
    """Power cuts and full disks are judged by the same audit."""
    script = """
        import pathlib, shutil, sys, emberstore as es
        from torture.crashing import job, ledger, reference, released, victims
        from torture import trials
        made, clean = reference.Reference.make(), pathlib.Path(sys.argv[1], "clean")
        def work():
            one = job.Job(ledger.Auditor(clean, made), 0, lambda said: None)
            for stage in ("commit_kept", "snapshot", "export", "close", "migrate"):
                one.run(stage)
            return one.ledger
        right = victims.in_child(work)
        def changing(change, name="store"):
            def fault(site):
                with es.Store(site / name) as store:
                    change(store)
            return fault
        def count_a_waiting_id(store):
            counters = next(store._session.engine().tables["b"].residency.scan()).counters
            store["b"].lookup(counters["id"][counters["count"] == 1][:1])
        faults = {
            "none": lambda site: None,
            "a commit": changing(lambda store: store.rollback()),
            "state": changing(lambda store: store.table("a", reset_optimizer=True)),
            "a count": changing(count_a_waiting_id),
            "a kept commit": changing(lambda store: store.release("best")),
            "the base": changing(lambda store: store.snapshot(store.path.with_name("other"))),
            "a migration": lambda site: released.copy_to(site / "released"),
            "its row": changing(lambda store: store["items"].delete([1005]), "released"),
            "its kept commit": changing(lambda store: store.release("first"), "released"),
            "a snapshot": lambda site: shutil.rmtree(site / "snapshots" / "000"),
            "its rows": lambda site: next(site.glob("snapshots/*/*.arrow")).unlink(),
            "an export": lambda site: next(site.glob("exports/*")).write_bytes(b"PAR1"),
            "debris": lambda site: [(site / "snapshots" / n).mkdir() for n in (".a", ".b")],
        }
        for name, fault in faults.items():
            victims.in_child(lambda: bool(fault(shutil.copytree(clean, clean.with_name(name)))))
            try:
                ledger.Auditor(clean.with_name(name), made).settle(right, right)
                print(name)
            except trials.Broken:
                pass
    """
    unnoticed = run_python(script, tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert unnoticed.splitlines() == ["none"]


def test_the_audit_notices_ranks_that_have_both_lost_a_commit(tmp_path):
    script = """
        import pathlib, sys
        from torture.crashing import job, ledger, ranks, reference
        from torture import trials
        auditor = ledger.Auditor(pathlib.Path(sys.argv[1], "site"), reference.Reference.make(2))
        def work():
            one = job.Job(auditor, 0, lambda said: None)
            one.commit()
            return one.ledger
        right, _ = ranks.on_each(2, work)
        auditor.settle(right, right)
        later = right | {"latest": right["latest"] | {"trained": 2}}
        try:
            auditor.settle(later, later)
        except trials.Broken:
            print("noticed")
    """
    assert "noticed" in run_python(script, tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
