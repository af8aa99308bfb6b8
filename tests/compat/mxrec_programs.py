"""Whole programs on the mxrec front, each in processes of its own."""

import pytest

import emberstore as es
from tests.compat.support import check_whole_program, manual, run_script
from tests.nn.only.support import figures
from tests.support import TORCHRUN, contents


def test_train_save_and_predict_in_a_new_process(tmp_path):
    check_whole_program("mxrec_clicks.py", tmp_path)


def test_the_manual_runs(tmp_path):
    blocks = manual("From mxrec")
    (tmp_path / "model.toml").write_text(blocks["toml"])
    run_script("-c", blocks["python"], cwd=tmp_path)
    assert (tmp_path / "saved/sparse-10").is_dir()


def test_two_ranks_under_torchrun_train_as_one_process_does(tmp_path):
    script = "tests/compat/mxrec_ranks.py"
    one = run_script(script, tmp_path / "one")
    two = run_script(*TORCHRUN, script, tmp_path / "two", GLOO_SOCKET_IFNAME="lo")
    rows, capacity = figures(one["Rank 0"])
    shards = [figures(two[f"Rank {rank}"]) for rank in (0, 1)]
    assert sum(held for held, _ in shards) == rows
    assert all(held > rows / 3 and cached == capacity / 2 for held, cached in shards)
    with es.Store() as alone, es.Store() as sharded:
        alone.restore(tmp_path / "one/sparse-12")
        sharded.restore(tmp_path / "two/sparse-12")
        for name in "abc":
            assert sharded[name].updates == 12
            expected, found = contents(alone[name]), contents(sharded[name])
            assert found.keys() == expected.keys()
            for row_id, row in expected.items():
                assert found[row_id]["count"] == row["count"]
                assert found[row_id]["vector"] == pytest.approx(row["vector"], abs=1e-5)


def test_the_stores_group_has_the_jobs_timeout(tmp_path):
    (script := tmp_path / "job.py").write_text(
        """
import datetime, sys, torch, torch.distributed as dist
from emberstore.compat import mxrec
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=4321))
with mxrec.init("examples/mxrec_clicks.toml", path=sys.argv[1]) as store:
    backend = store._coordinator.wire._group._get_backend(torch.device("cpu"))
    sys.stdout.write(f"Rank {store.rank}  {backend.options._timeout.seconds}\\n")
dist.destroy_process_group()
"""
    )
    printed = run_script(*TORCHRUN, script, tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
    assert (printed["Rank 0"], printed["Rank 1"]) == ("4321", "4321")
