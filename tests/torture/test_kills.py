import os

from tests.support import run_python
from torture import kills
from torture.crashing.job import STAGES


def test_a_kill_in_each_stage_leaves_exactly_a_commit(tmp_path):
    outcomes = kills.run(tmp_path, len(STAGES), seed=0)
    assert outcomes.total() == len(STAGES)
    assert len(outcomes) > 1


def test_the_audit_notices_each_kind_of_fault(tmp_path):
    """Power cuts and full disks are judged by the same audit."""
    script = """
        import pathlib, shutil, sys, emberstore as es
        from torture.crashing import job, ledger, reference, victims
        from torture import trials
        made, clean = reference.Reference.make(), pathlib.Path(sys.argv[1], "clean")
        def work():
            one = job.Job(ledger.Auditor(clean, made), 0, lambda said: None)
            for stage in ("commit_kept", "snapshot", "export", "close"):
                one.run(stage)
            return one.ledger
        right = victims.in_child(work)
        def changing(change):
            def fault(site):
                with es.Store(site / "store") as store:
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
