"""Layers that move distinct rows, on a GPU: the shared cases, and those about its streams."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import emberstore.nn.torch as enn
from tests.nn.device_cases import *  # noqa: F403
from tests.nn.device_cases import Mixed, train_mixed
from tests.nn.test_torch_cuda import FIRST, batches, table_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def device():
    return "cuda"


def test_neither_pass_waits_for_the_gpu(store):
    layer, ids = enn.EmbeddingBag(table_in(store), transfer="distinct").cuda(), batches(1, "cpu")[0]
    optimizer = enn.TableOptimizer(layer, overlap=True)
    for spin in (1, 1, 2_000_000_000):  # The first use of a kernel or a buffer waits.
        torch.cuda.synchronize()
        torch.cuda._sleep(spin)
        spun = torch.cuda.current_stream().record_event()
        layer(ids).sum().backward()
        optimizer.step()
    assert not spun.query()
    assert layer.table.updates == 3
    assert spun.query()


def test_a_gpu_that_lags_gets_each_batchs_own_rows(store):
    layer, ids = (
        enn.Embedding(table_in(store), transfer="distinct").cuda().eval(),
        batches(200, "cpu"),
    )
    layer(ids[0])
    torch.cuda._sleep(500_000_000)
    assert_close(torch.stack([*map(layer, ids)]).cpu(), torch.tensor(FIRST[np.stack(ids)]))


def test_the_path_is_allowed_where_only_deterministic_algorithms_are(store):
    torch.use_deterministic_algorithms(True)
    try:
        assert train_mixed(Mixed(store, "distinct").cuda())
    finally:
        torch.use_deterministic_algorithms(False)
