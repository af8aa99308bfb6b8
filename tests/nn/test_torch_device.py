"""The path to a device, with the CPU for that device: all of it but pinning and streams."""

import pytest
import torch

import emberstore.nn.torch as enn
from tests.nn.device_cases import *  # noqa: F403
from tests.nn.device_cases import filled, moved


@pytest.fixture
def device():
    return "cpu"


def test_by_default_a_result_on_the_cpu_is_made_by_the_table(store):
    layer = enn.Embedding(filled(store))
    assert moved(lambda: layer(torch.tensor([1])).sum().backward()).uploads == 0


def test_a_converted_model_takes_the_argument(store):
    model = enn.convert(torch.nn.EmbeddingBag(4, 2), store, optimizer=None, transfer="distinct")
    assert moved(lambda: model(torch.tensor([[1]]))).uploads == 1


def test_an_unknown_transfer_is_refused_before_a_table_is_made(store):
    with pytest.raises(ValueError, match=r"transfer must be \"distinct\", .* not 'rows'"):
        enn.convert(torch.nn.Embedding(4, 2), store, optimizer=None, transfer="rows")
    assert not store.tables
