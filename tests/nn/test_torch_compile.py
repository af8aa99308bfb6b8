"""Layers inside one compiled graph, against the same layers outside it."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import emberstore as es
import emberstore.nn.torch as enn
from tests.nn.support import Model, batches, filled, matrix
from tests.support import column

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore:The .grad attribute of a"
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Everything(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.single, self.frozen = enn.Embedding(table), enn.Embedding(table, freeze=True)
        self.rows, self.most = enn.EmbeddingBag(table, "sqrtn"), enn.EmbeddingBag(table, "max")
        self.closed = enn.EmbeddingBag(table, "sum", include_last_offset=True)
        self.many = enn.EmbeddingBagCollection({"a": table, "b": table, "unused": table})
        self.weights = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, ids):
        flat, ends = ids.flatten(), torch.arange(len(ids) + 1) * 3
        weights = self.weights.repeat(len(ids))
        self.single(ids + 100)  # Though nothing uses these vectors, their ids count.
        found = self.many({"a": (flat, ends.diff(), weights), "b": ids, "unused": ids + 200})
        vectors = self.single(ids) * self.single(ids) * self.frozen(ids)
        bags = self.rows(ids) * self.most(flat, ends[:-1]) + self.closed(flat, ends, weights)
        return (vectors.sum(1) + bags + found["a"] * found["b"]).tanh().sum()


def run(model, call, some):
    optimizer = enn.TableOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    for batch in some:
        call(batch.flip(0)).backward()
        model.zero_grad()
        for _ in range(2):
            call(batch).backward()
        optimizer.step()


def assert_alike(ours, theirs):
    ids = theirs.scan().read_all()["id"]
    assert (len(ours), ours.updates) == (len(theirs), theirs.updates)
    assert column(ours, "count", ids) == column(theirs, "count", ids)
    assert_close(matrix(ours), matrix(theirs))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_every_layer_trains_the_same_in_a_full_graph(store, backend):
    with es.Store() as other:
        rule = es.optim.SGD(0.1, weight_decay=0.5)  # A step with a zero gradient would show.
        tables = [filled(each, optimizer=rule, padding_id=0) for each in (store, other)]
        ours, theirs = map(Everything, tables)
        compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
        some = [batch[: 4 + n] for n, batch in enumerate(batches(3))]
        run(ours, compiled, some)
        run(theirs, theirs, some)
        assert_alike(*tables)
        assert_close(*(torch.tensor(table.lookup(range(200, 240))) for table in tables))
        assert_close(ours.weights, theirs.weights)


@pytest.mark.parametrize("how", ["inside", "around", "around, reentrant"])
def test_checkpointing_counts_once_in_a_graph_too(store, how):
    with es.Store() as other:
        tables = [filled(each) for each in (store, other)]
        ours, theirs = (Model(enn.Embedding(table)) for table in tables)
        one = torch.ones((), requires_grad=True)

        def compiled(function):
            return torch.compile(function, backend="aot_eager", fullgraph=how != "inside")

        def checkpointed(function):
            reentrant = "reentrant" in how
            return lambda ids: checkpoint(
                lambda ids, one: function(ids) * one, ids, one, use_reentrant=reentrant
            )

        call = compiled(checkpointed(ours)) if how == "inside" else checkpointed(compiled(ours))
        run(ours, call, batches(2))
        run(theirs, theirs, batches(2))
        assert_alike(*tables)


def test_a_graph_changes_nothing_where_the_layer_would_not(store):
    model, batch = Model(enn.Embedding(filled(store))), batches(1)[0]
    optimizer = enn.TableOptimizer(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.autograd.grad(compiled(batch), list(model.parameters()))
    store.commit()
    with torch.no_grad():
        assert compiled(batch + 30) == model(batch + 30)
    with pytest.raises(TypeError, match="must be integers"):
        compiled(batch.float())
    compiled.eval()(batch + 30).backward()
    optimizer.step()
    assert not store.changed_since_commit
    assert store["t"].updates == 0


def test_one_graph_serves_layers_over_different_tables(store):
    layers = [enn.Embedding(store.table(name, 4)) for name in "ab"]
    read = torch.compile(lambda layer, ids: layer(ids) * 2, backend="aot_eager", fullgraph=True)
    read(layers[0], torch.tensor([1]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(read(layers[1], torch.tensor([2])), layers[1](torch.tensor([2])) * 2)
    assert [(1 in layer.table, 2 in layer.table) for layer in layers] == [
        (True, False),
        (False, True),
    ]


def test_export_names_the_way(store):
    with pytest.raises(RuntimeError, match="materialize"):
        torch.export.export(Model(enn.Embedding(filled(store))), (batches(1)[0],))
