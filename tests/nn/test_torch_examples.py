"""The PyTorch examples, on small generated data and on public data."""

import os
import re
import signal
import sys

import numpy as np
import pytest
import scipy.sparse
import torch

import emberstore as es
import emberstore.nn.torch as enn
from tests.examples.test_examples import click_line, figures, read_clicks, run_script, write
from tests.support import ROOT, files_in, public_data, python

sys.path.insert(0, str(ROOT / "examples"))  # as Python does for a script

import click_log
import factorization
import graph
import torch_dlrm
import torch_factorization
import torch_graph
from reporting import auc

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")


@pytest.fixture(autouse=True)
def one_thread():
    """Digests depend on the order of PyTorch's sums, and so on its threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def spilled(line):
    rows, cached, _, disk_reads = figures(line)
    return cached < rows / 5 and disk_reads > 1000


class Numbered(torch.nn.Module):
    """`nn.Embedding` over a known set of ids, starting from the rows that a table has."""

    def __init__(self, ids, table):
        super().__init__()
        self.ids = torch.from_numpy(np.unique(ids))
        start = torch.from_numpy(table.lookup(self.ids, train=False))
        self.rows = torch.nn.Embedding.from_pretrained(start, freeze=False)

    def forward(self, ids):
        return self.rows(torch.searchsorted(self.ids, ids.contiguous()))


def test_the_click_model_learns_as_it_does_on_nn_embedding(run, tmp_path):
    data = public_data("criteo/terabyte_day0_8k.tsv")
    ours = run(torch_dlrm.main, "--data", data, "--store", tmp_path)

    log = click_log.read(data)
    batches = list(log.training_batches(torch_dlrm.BATCH_SIZE))
    ids = np.concatenate([torch_dlrm.category_ids(batch) for batch in [*batches, log.held_out]])
    with es.Store() as scratch:
        untrained = torch_dlrm.make_table(scratch, None)
        untrained.lookup(ids[: log.training_size])  # other ids read as zeros, as in the example
        embedding = Numbered(ids, untrained)
    torch.manual_seed(0)
    model = torch_dlrm.Dlrm(embedding)
    before = auc(log.held_out.clicked, torch_dlrm.predict(model, log.held_out))
    dense = [*model.bottom.parameters(), *model.top.parameters()]
    optimizers = [
        torch.optim.Adam(dense, torch_dlrm.DENSE_LR),
        torch.optim.Adagrad(embedding.parameters(), torch_dlrm.TABLE_LR, eps=torch_dlrm.TABLE_EPS),
    ]
    for batch in batches:
        torch_dlrm.learn(model, optimizers, batch)
    expected = auc(log.held_out.clicked, torch_dlrm.predict(model, log.held_out))

    assert figures(ours["Held-out AUC"])[0] == pytest.approx(expected, abs=0.005)
    assert expected > max(before + 0.05, 0.58)
    assert spilled(ours["Categories"])
    with es.Store(tmp_path) as store:  # the dense layers alone could come close to that AUC
        rows = enn.Embedding(store["categories"]).eval()(embedding.ids)
    torch.testing.assert_close(rows, embedding.rows.weight, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_click_model_resumes_after_a_kill(run, tmp_path):
    options = ["--impressions", 4000, "--commit-every", 4, "--store"]
    code = """
        import itertools, os, sys
        sys.path.insert(0, "examples")
        import torch_dlrm
        learn, steps = torch_dlrm.learn, itertools.count(1)

        def learn_and_die(*arguments):
            learn(*arguments)
            if next(steps) == 10:
                os.kill(os.getpid(), 9)

        torch_dlrm.learn = learn_and_die
        torch_dlrm.main(sys.argv[1:])
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with python(code, *options, tmp_path / "killed", env=environment) as process:
        process.communicate(timeout=300)
    assert process.returncode == -signal.SIGKILL
    resumed = run(torch_dlrm.main, *options, tmp_path / "killed")
    whole = run(torch_dlrm.main, *options, tmp_path / "whole", "--cached", 1)
    again = run(torch_dlrm.main, *options, tmp_path / "whole")
    assert (resumed["Resumed"], again["Resumed"]) == ("at step 8 of 13", "at step 13 of 13")
    assert resumed["Digest"] == whole["Digest"] == again["Digest"]


def test_the_click_model_leaves_other_stores_alone(run, tmp_path):
    with es.Store(tmp_path / "other") as store:
        store.table("categories", dim=2)
    run(torch_dlrm.main, "--impressions", 100, "--store", tmp_path / "ours")
    before = files_in(tmp_path)
    for name, message in [("other", "not this example's store"), ("ours", "another log")]:
        with pytest.raises(SystemExit, match=message):
            run(torch_dlrm.main, "--impressions", 200, "--store", tmp_path / name)
    assert files_in(tmp_path) == before


def test_a_logs_integers_are_also_given_on_a_log_scale(tmp_path):
    log = read_clicks(write(tmp_path, click_line(1, I1="", I2="-1", I3="99") * 5))
    assert log.numbers[0, :3] == pytest.approx([0, -np.log(2), np.log(100)])


def test_factorization_learns_the_same_with_few_and_all_rows_cached(run):
    options = ["--ratings", 20_000, "--epochs", 3]
    small = run(torch_factorization.main, *options)
    assert small["Digest"] == run(torch_factorization.main, *options, "--cached", 1)["Digest"]
    error, baseline = figures(small["Held-out RMSE"])
    assert error < 0.85 * baseline
    assert spilled(small["Items"])


@pytest.mark.slow
def test_factorization_learns_public_ratings(run):
    data = public_data("movietweetings/ratings_100k.dat")
    report = run(torch_factorization.main, "--data", data, "--epochs", 2)
    error, baseline = figures(report["Held-out RMSE"])
    assert error < 0.95 * baseline


def test_the_blocks_make_up_the_matrix_and_a_later_rating_wins():
    users, items = np.array([300, 0, 300, 127, 300]), np.array([1, 2, 0, 2, 1])
    blocks = list(factorization.Matrix(users, items, np.arange(1.0, 6), (301, 3)).blocks())
    whole = torch.cat([torch_factorization.tensors(block)[1].to_dense() for block in blocks])
    assert whole[[0, 127, 300]].tolist() == [[0, 0, 2], [0, 0, 4], [3, 5, 0]]
    assert whole.count_nonzero() == 4
    assert np.concatenate([block.users for block in blocks]).tolist() == list(range(301))


def test_the_graph_convolution_learns_the_same_with_few_and_all_rows_cached(run):
    small = run(torch_graph.main, "--nodes", 2000)
    assert small["Digest"] == run(torch_graph.main, "--nodes", 2000, "--cached", 1)["Digest"]
    assert figures(small["Accuracy"])[0] > 0.9
    assert spilled(small["Nodes"])


def test_a_batch_holds_two_hops_of_the_normalized_adjacency():
    def dense(csr):
        return scipy.sparse.csr_array((csr.values, csr.indices, csr.indptr), csr.shape).toarray()

    network, chosen = graph.Graph(200), np.array([7, 150, 3])
    adjacency, (batch,) = dense(network.adjacency), network.batches(chosen)
    roots = np.sqrt((adjacency > 0).sum(axis=1))
    assert adjacency == pytest.approx(((adjacency.T + np.eye(200)) > 0) / np.outer(roots, roots))
    assert dense(batch.second) @ dense(batch.first) == pytest.approx(
        (adjacency @ adjacency)[chosen]
    )


@pytest.mark.slow
def test_the_jax_example_learns_what_the_pytorch_one_does(run, tmp_path):
    options = ["--ratings", 20_000, "--epochs", 3]
    done = run_script(
        "jax_factorization.py", *options, cwd=tmp_path
    )  # JAX does not survive a fork.
    assert done.returncode == 0, done.stderr
    (line,) = re.findall("Held-out RMSE(.*)", done.stdout)
    error, baseline = figures(line)
    expected = figures(run(torch_factorization.main, *options)["Held-out RMSE"])[0]
    assert error == pytest.approx(expected, abs=2e-4)
    assert error < 0.95 * baseline
