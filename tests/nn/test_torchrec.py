"""The TorchRec collections, against TorchRec's own."""

import copy
import warnings

import pytest
import torch
from torch.testing import assert_close

import emberstore as es
import emberstore.nn.torch as enn
from tests.nn.support import START, filled

with warnings.catch_warnings(action="ignore"):  # It uses parts of PyTorch that are deprecated.
    import torchrec
    from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
    from torchrec.models.dlrm import DLRM

    import emberstore.nn.torchrec as erec

ROWS, KEYS = 30, ["user", "seen", "bought", "tags"]
RULE = es.optim.Adagrad(0.05)


def bag_configs(last_dim=8):
    return [
        EmbeddingBagConfig(ROWS, 8, "user"),
        EmbeddingBagConfig(ROWS, 8, "goods", feature_names=["bought", "seen"]),
        EmbeddingBagConfig(
            ROWS, last_dim, "tags", feature_names=["tags"], pooling=PoolingType.MEAN
        ),
    ]


def features(seed, sizes=(6, 6, 6, 6), weighted=False):
    """With sizes that differ, each key has its distinct bags once, for six samples."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (sum(sizes),), generator=random)
    values = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
    options = (
        {"weights": torch.rand(len(values), generator=random).requires_grad_()} if weighted else {}
    )
    if len(set(sizes)) > 1:
        inverse = torch.stack([torch.randint(n, (6,), generator=random) for n in sizes])
        options["stride_per_key_per_rank"] = [[n] for n in sizes]
        options["inverse_indices"] = KEYS[::-1], inverse.flip(0)
    return KeyedJaggedTensor(KEYS, values, lengths=lengths, **options)


def dlrm(device=None):
    torch.manual_seed(0)
    return DLRM(torchrec.EmbeddingBagCollection(bag_configs(), device=device), 5, [16, 8], [16, 1])


def click_batch(step):
    random = torch.Generator().manual_seed(step)
    return torch.rand(6, 5, generator=random), features(step), torch.rand(6, 1, generator=random)


def train(model, optimizer, steps=30):
    losses = []
    for dense, sparse, labels in map(click_batch, range(steps)):
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, sparse), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


def joined(model):
    return enn.TableOptimizer(model, dense=torch.optim.Adagrad(model.parameters(), 0.05))


class Flat(torch.nn.Module):
    """An exported program takes tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, dense, values, lengths):
        return self.model(dense, KeyedJaggedTensor(KEYS, values, lengths=lengths))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_converted_dlrm_matches_the_original_and_so_does_its_exported_copy(store):
    theirs, ours = dlrm(), enn.convert(dlrm(), store, optimizer=RULE, capacity=4)
    assert type(ours.sparse_arch.embedding_bag_collection) is erec.EmbeddingBagCollection
    assert list(store.tables) == ["user", "goods", "tags"]
    expected = train(theirs, torch.optim.Adagrad(theirs.parameters(), 0.05))
    assert_close(train(ours, joined(ours)), expected)
    assert store["goods"].stats().disk_reads > 0

    plain = enn.materialize(ours)
    assert [type(module) for module in plain.modules()] == [type(m) for m in theirs.modules()]
    assert_close(plain.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)
    dense, sparse, _ = click_batch(99)
    inputs = dense, sparse.values(), sparse.lengths()
    program = torch.export.export(Flat(plain), inputs)
    for found in (ours(dense, sparse), plain(dense, sparse), program.module()(*inputs)):
        assert_close(found, theirs(dense, sparse))


def test_a_dlrm_on_the_meta_device_draws_rows_as_its_configs_say(store):
    model = enn.convert(dlrm(torch.device("meta")), store, optimizer=RULE, prefix="ctr_")
    assert len(store["ctr_goods"]) == 0
    assert store["ctr_goods"].initializer == es.init.Uniform(-(ROWS**-0.5), ROWS**-0.5)
    train(model, joined(model), 3)
    plain, inputs = enn.materialize(model.eval()), click_batch(0)[:2]
    assert plain.sparse_arch.embedding_bag_collection.device == torch.device("cpu")
    assert_close(plain(*inputs), model(*inputs))


def test_some_of_a_collections_tables_can_be_converted(store):
    theirs, ours = dlrm(), enn.convert(dlrm(), store, optimizer=RULE, include=["goods"])
    assert list(store.tables) == ["goods"]
    expected = train(theirs, torch.optim.Adagrad(theirs.parameters(), 0.05), 5)
    assert_close(train(ours, joined(ours), 5), expected)


def assert_one_step_alike(store, ours, layers, results):
    assert_close(*results)
    sum(result.tanh().sum() for result in results).backward()
    enn.TableOptimizer(ours).step()
    for name, layer in layers.items():
        expected = layer.weight - layer.weight.grad.to_dense()
        assert_close(torch.from_numpy(store[name].lookup(range(ROWS))), expected.detach())


def copy_rows(layers, store):
    for name, layer in layers.items():
        store[name].assign(range(ROWS), layer.weight.detach())


@pytest.mark.parametrize("sizes", [(6, 6, 6, 6), (2, 6, 3, 1)])
@pytest.mark.parametrize("weighted", [False, True])
def test_bags_are_torchrecs(store, weighted, sizes):
    configs = bag_configs(last_dim=4)
    configs[0].feature_names = ["user", "seen"]  # "seen" then has two tables.
    if weighted:
        configs[2].pooling = PoolingType.SUM
    theirs = torchrec.EmbeddingBagCollection(copy.deepcopy(configs), is_weighted=weighted)
    ours = erec.EmbeddingBagCollection(
        configs, store, is_weighted=weighted, optimizer=es.optim.SGD(1)
    )
    copy_rows(theirs.embedding_bags, store)
    given = [features(1, sizes, weighted=True) for _ in range(2)]
    found, expected = ours(given[0]), theirs(given[1])
    assert type(found) is type(expected)
    assert (found.keys(), found.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert (ours.is_weighted(), ours.embedding_bag_configs()) == (weighted, configs)
    assert_one_step_alike(store, ours, theirs.embedding_bags, (found.values(), expected.values()))
    assert_close(*(each.weights().grad for each in given))


@pytest.mark.parametrize("converted", [False, True])
def test_sequences_are_torchrecs(store, converted):
    configs = [
        EmbeddingConfig(ROWS, 4, "goods", feature_names=["seen", "bought"]),
        EmbeddingConfig(ROWS, 4, "other", feature_names=["seen"]),
    ]
    theirs, rule = torchrec.EmbeddingCollection(configs, need_indices=True), es.optim.SGD(1)
    if converted:
        ours = enn.convert(copy.deepcopy(theirs), store, optimizer=rule)
        assert_close(enn.materialize(ours).state_dict(), theirs.state_dict())
    else:
        ours = erec.EmbeddingCollection(configs, store, need_indices=True, optimizer=rule)
        copy_rows(theirs.embeddings, store)
    assert ours.embedding_names_by_table() == theirs.embedding_names_by_table()
    assert (ours.embedding_dim(), ours.need_indices()) == (4, True)
    results = [model(features(2, (2, 6, 3, 1))) for model in (ours, theirs)]
    assert_close(*({k: (v.lengths(), v.weights()) for k, v in each.items()} for each in results))
    values = [torch.cat([jagged.values() for jagged in each.values()]) for each in results]
    assert_one_step_alike(store, ours, theirs.embeddings, values)


def test_the_plain_collections_follow_inverse_indices(store):
    table, start = filled(store), torch.tensor(START)
    given = KeyedJaggedTensor(
        ["f"],
        torch.tensor([1, 2, 4, 3]),
        lengths=torch.tensor([1, 2, 1]),
        stride_per_key_per_rank=[[3]],
        inverse_indices=(["f"], torch.tensor([[2, 0, 1, 2]])),
    )
    expected = [start[ids] for ids in ([3], [1], [2, 4], [3])]
    assert_close(list(enn.EmbeddingCollection({"f": table})(given)["f"].unbind()), expected)
    bags = enn.EmbeddingBagCollection({"f": table}, "sum")
    found = bags(given)["f"]
    assert_close(found, torch.stack([each.sum(0) for each in expected]))
    found.sum().backward()
    enn.TableOptimizer(bags).step()
    assert_close(table.lookup([1, 3]), START[[1, 3]] - [[0.1], [0.2]], check_dtype=False)


def test_prefetch_announces_each_tables_ids(store, monkeypatch):
    calls, given = {}, features(0)
    monkeypatch.setattr(es.Table, "prefetch", lambda t, ids: calls.update({t.name: ids.tolist()}))
    model = erec.EmbeddingBagCollection(bag_configs(), store)
    list(es.prefetched([given], lambda batch: (model, batch)))
    ids = {key: given[key].values().tolist() for key in KEYS}
    assert calls == {"user": ids["user"], "goods": ids["bought"] + ids["seen"], "tags": ids["tags"]}


def test_bad_configs_and_features_are_named_and_change_nothing(store):
    drawn = EmbeddingBagConfig(3, 4, "t", init_fn=torch.nn.init.xavier_normal_)
    for error, message, configs in [
        (TypeError, "a list of EmbeddingBagConfig", [EmbeddingConfig(3, 4, "t")]),
        (ValueError, "two tables named 'user'", bag_configs() * 2),
        (ValueError, "Pass initializer=", [*bag_configs(), drawn]),
        (ValueError, "dim must be", bag_configs(last_dim=10_000)),
    ]:
        with pytest.raises(error, match=message):
            erec.EmbeddingBagCollection(configs, store)
    assert not store.tables
    model = erec.EmbeddingBagCollection(bag_configs(), store, is_weighted=True)
    uneven = features(0, (2, 6, 3, 1), weighted=True)
    uneven._inverse_indices = None
    store.commit()
    for error, message, given in [
        (TypeError, "must be a KeyedJaggedTensor", {"user": torch.tensor([1])}),
        (KeyError, r"lacks \['tags'\]", features(0, weighted=True).split([3, 1])[0]),
        (ValueError, "has no weights", features(0)),
        (ValueError, "need inverse_indices", uneven),
    ]:
        with pytest.raises(error, match=message):
            model(given)
    assert not store.changed_since_commit
    with pytest.raises(ValueError, match="not made by convert"):
        enn.materialize(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attribute of a")
def test_a_compiled_dlrm_matches_the_original(store):
    theirs, ours = dlrm(), enn.convert(dlrm(), store, optimizer=RULE)
    expected = train(theirs, torch.optim.Adagrad(theirs.parameters(), 0.05), 3)
    torch.compiler.reset()
    assert_close(
        train(torch.compile(ours, backend="aot_eager", fullgraph=True), joined(ours), 3), expected
    )
