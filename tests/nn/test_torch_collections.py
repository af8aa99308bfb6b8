"""The collections, against a `torch.nn` layer for each table."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import emberstore as es
import emberstore.nn.torch as enn
from tests.nn.support import DIM, START, dense, filled, matrix
from tests.support import contents

VALUES, LENGTHS = torch.tensor([1, 4, 4, 7, 2]), torch.tensor([0, 3, 2], dtype=torch.int32)
STARTS, GRID = torch.tensor([0, 0, 3]), torch.tensor([[4, 5], [6, 6], [1, 9]])


@pytest.fixture
def tables(store):
    shared, own = filled(store, "shared"), filled(store, "own")
    return {"seen": shared, "user.id": own, "bought": shared}


def assert_one_step_alike(model, tables, ours, theirs, weights):
    optimizer = enn.TableOptimizer(model)
    assert list(ours) == list(tables)
    assert_close(ours, theirs)
    for results in (ours, theirs):
        sum(n * each.tanh().sum() for n, each in enumerate(results.values(), 1)).backward()
    optimizer.step()
    for feature, weight in weights.items():
        assert tables[feature].updates == 1
        assert_close(matrix(tables[feature]), weight - 0.1 * weight.grad)


def test_features_share_tables_or_have_their_own(tables):
    model, shared, own = enn.EmbeddingCollection(tables), dense(), dense()
    ours = model({"bought": GRID, "seen": VALUES, "user.id": VALUES[0], "label": None})
    ours["seen"].relu_()
    theirs = {"seen": shared(VALUES).relu(), "user.id": own(VALUES[0]), "bought": shared(GRID)}
    weights = {"seen": shared.weight, "user.id": own.weight}
    assert_one_step_alike(model, tables, ours, theirs, weights)


@pytest.mark.parametrize("last_mode", ["sum", "mean"])
def test_bags_come_as_values_with_lengths_or_as_rows(tables, last_mode):
    model = enn.EmbeddingBagCollection(
        tables, {"seen": "sum", "user.id": "mean", "bought": last_mode}
    )
    shared, own = dense().weight, dense().weight
    mine, yours = (torch.linspace(1, 2, 5).requires_grad_() for _ in range(2))
    ours = model({"seen": (VALUES, LENGTHS, mine), "user.id": [VALUES, LENGTHS], "bought": GRID})
    theirs = {
        "seen": F.embedding_bag(VALUES, shared, STARTS, mode="sum", per_sample_weights=yours),
        "user.id": F.embedding_bag(VALUES, own, STARTS),
        "bought": F.embedding_bag(GRID, shared, mode=last_mode),
    }
    assert_one_step_alike(model, tables, ours, theirs, {"seen": shared, "user.id": own})
    assert_close(mine.grad, yours.grad)


def test_objects_with_the_methods_of_torchrecs_jagged_tensors_are_taken(tables):
    jagged = SimpleNamespace(
        values=lambda: VALUES, lengths=lambda: LENGTHS, weights_or_none=lambda: None
    )
    keyed = SimpleNamespace(to_dict=lambda: dict.fromkeys(tables, jagged))
    vectors = torch.tensor(START)[VALUES].split(LENGTHS.tolist())
    assert_close(enn.EmbeddingCollection(tables)(keyed)["seen"].unbind(), vectors)
    bags = enn.EmbeddingBagCollection(tables, "sum")(keyed)
    assert_close(bags["bought"], torch.stack([each.sum(0) for each in vectors]))


def test_a_batch_is_counted_whole_before_any_id_is_admitted(store):
    table = store.table("t", DIM, admission=es.admit.MinCount(2))
    results = enn.EmbeddingCollection({"a": table, "b": table})({"a": VALUES[:1], "b": VALUES[:1]})
    assert results["a"].all()


def test_unused_and_frozen_features_are_not_stepped(tables):
    for table in tables.values():
        table.optimizer = es.optim.SGD(0.1, weight_decay=0.5)
    model = enn.EmbeddingCollection(tables)
    model["user.id"].requires_grad_(False)
    optimizer = enn.TableOptimizer(model)
    results = model({"seen": VALUES[:2], "user.id": VALUES[:2], "bought": GRID})
    assert not results["user.id"].requires_grad
    (results["seen"] * results["user.id"]).sum().backward()
    optimizer.step()
    assert tables["user.id"].updates == 0
    moved = (matrix(tables["seen"]) != torch.tensor(START)).any(1)
    assert moved.nonzero().flatten().tolist() == [1, 4]


def test_a_frozen_collection_keeps_the_rows_that_it_reads(store, tables, clock):
    model = enn.EmbeddingBagCollection(tables, freeze=True)
    clock.now += 100
    model({"seen": GRID[:1], "user.id": GRID[1:2] + 500, "bought": GRID[2:]})
    for name in ("shared", "own"):
        store.table(name, max_cold_secs=50).evict()
    assert (set(contents(store["shared"])), len(store["own"])) == ({4, 5, 1, 9}, 0)


def test_tables_of_one_name_in_two_stores_stay_apart(store):
    with es.Store() as other:
        tables = {"a": filled(store), "b": filled(other)}
        model, a, b = enn.EmbeddingCollection(tables), dense(), dense()
        ours, theirs = model({"a": VALUES, "b": GRID}), {"a": a(VALUES), "b": b(GRID)}
        assert_one_step_alike(model, tables, ours, theirs, {"a": a.weight, "b": b.weight})


def test_a_new_table_does_not_take_the_place_of_a_dropped_one(store, tables):
    model, batch = enn.EmbeddingCollection(tables), dict.fromkeys(tables, GRID + 100)
    optimizer = enn.TableOptimizer(model)
    sum(model(batch).values()).sum().backward()
    store.drop("own")
    new = filled(store, "own")
    for call in (lambda: model(batch), optimizer.step):
        with pytest.raises(es.ClosedError, match="'own' was dropped"):
            call()
    assert (len(new), new.updates, store["shared"].updates) == (len(START), 0, 0)


def test_a_result_that_overflows_in_one_table_stops_all(tables):
    tables["user.id"].optimizer.lr = 1e30
    model = enn.EmbeddingCollection(tables)
    optimizer = enn.TableOptimizer(model)
    sum(model(dict.fromkeys(tables, GRID)).values()).sum().mul(1e30).backward()
    with pytest.raises(ValueError, match="'own'"):
        optimizer.step()
    for table in tables.values():
        assert_close(matrix(table), torch.tensor(START))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attribute of a")
@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_a_collection_can_be_compiled_or_checkpointed(tables, wrapper):
    model, shared, own = enn.EmbeddingBagCollection(tables), dense().weight, dense().weight

    def squashed(features):
        return {feature: bags.tanh() for feature, bags in model(features).items()}

    features = dict.fromkeys(tables, (VALUES, LENGTHS))
    if wrapper == "compile":
        ours = torch.compile(squashed, backend="aot_eager")(features)
    else:
        ours = checkpoint(squashed, features, use_reentrant=False)
    weights = {"seen": shared, "user.id": own, "bought": shared}
    theirs = {name: F.embedding_bag(VALUES, w, STARTS).tanh() for name, w in weights.items()}
    assert_one_step_alike(model, tables, ours, theirs, weights)
    assert contents(tables["seen"])[4]["count"] == 4


def test_evaluation_mode_and_the_state_dict_reach_every_table(tables):
    model = enn.EmbeddingCollection(tables).eval()
    state = model.state_dict()
    assert not model(dict.fromkeys(tables, VALUES + 100))["bought"].any()
    model.load_state_dict(state)
    tables["user.id"].delete([1])
    with pytest.raises(RuntimeError, match="table 'own'"):
        model.load_state_dict(state)


def test_prefetch_announces_each_tables_ids_once(tables, monkeypatch):
    calls = []
    monkeypatch.setattr(es.Table, "prefetch", lambda t, ids: calls.append((t.name, ids.tolist())))
    model = enn.EmbeddingBagCollection(tables)
    batch = {"seen": (VALUES, LENGTHS), "user.id": torch.eye(2).to_sparse(), "bought": GRID[:1]}
    list(es.prefetched([batch], lambda batch: (model, batch)))
    assert calls == [("shared", [1, 4, 4, 7, 2, 4, 5]), ("own", [0, 1])]


@pytest.mark.parametrize(
    ("bought", "message"),
    [
        ((VALUES, LENGTHS + 1), "'bought': lengths add up to 8, but there are 5 ids"),
        ((VALUES, torch.tensor([6, -1])), r"'bought': lengths\[1\] is -1"),
        ((VALUES.float(), LENGTHS), "'bought': ids must be integers"),
        ("VALUES", r"'bought': expected a tensor, \(values, lengths\)"),
        (None, r"features lacks \['bought'\]"),
    ],
)
def test_one_bad_feature_changes_no_table(store, tables, bought, message):
    store.commit()
    features = {"seen": GRID, "user.id": GRID} | ({"bought": bought} if bought else {})
    with pytest.raises((TypeError, ValueError), match=message):
        enn.EmbeddingBagCollection(tables)(features)
    assert not store.changed_since_commit


def test_bad_declarations_are_named(tables):
    with pytest.raises(TypeError, match="must map features to tables"):
        enn.EmbeddingCollection(list(tables.values()))
    with pytest.raises(ValueError, match="no entry for the feature 'bought'"):
        enn.EmbeddingBagCollection(tables, {"seen": "sum", "user.id": "sum"})
    with pytest.raises(KeyError, match="no feature 'sold'"):
        enn.EmbeddingCollection(tables)["sold"]


@pytest.mark.parametrize("kind", [enn.EmbeddingCollection, enn.EmbeddingBagCollection])
@pytest.mark.parametrize("freeze", [False, True])
def test_unobserved_features_leave_no_trace_but_their_step(tables, clock, kind, freeze):
    model = kind(tables)
    model["user.id"].requires_grad_(not freeze)
    optimizer, before = enn.TableOptimizer(model), [contents(t) for t in tables.values()]
    clock.now += 100
    results = model(dict.fromkeys(tables, torch.tensor([[1, 500]])), observe=False)
    sum(each.sum() for each in results.values()).backward()
    optimizer.step()
    for (feature, table), rows in zip(tables.items(), before, strict=True):
        after = contents(table)
        assert (after[1].pop("vector") == rows[1].pop("vector")) == (freeze and "." in feature)
        assert after == rows


def test_found_is_nested_as_the_ids_are(store):
    ids = torch.nested.nested_tensor_from_jagged(torch.tensor([1, 500, 2]), STARTS[1:])
    vectors, found = enn.Embedding(filled(store)).eval()(ids, return_found=True)
    assert found.values().tolist() == [True, False, True]
    assert_close((vectors * found.unsqueeze(-1)).values(), vectors.values())
