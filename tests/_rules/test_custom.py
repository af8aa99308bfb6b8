"""Users' own rules and transforms."""

import inspect
import math
import os
import shutil
import types
import zlib

import numba
import numpy as np
import pytest

import emberstore as es
from benchmarks.rules import adagrad, as_rule, build_in_c
from emberstore import tools
from tests.support import ROOT, column, contents, files_in, run_python


@pytest.fixture(scope="module")
def c_adagrad(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    return build_in_c(tmp_path_factory.mktemp("c"))


def train(table, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        ids = rng.integers(0, 60, 50)
        table.update(ids, table.lookup(ids) + rng.standard_normal((50, table.dim)))


@pytest.mark.parametrize("language", ["python", "numba", "c"])
def test_custom_adagrad_is_the_built_in_through_commits_and_snapshots(
    request, tmp_path, clock, language
):
    function = {"python": adagrad, "numba": numba.njit(adagrad)}.get(language)
    rule = as_rule(function or request.getfixturevalue("c_adagrad"), 0.1)
    with es.Store(tmp_path / "custom", clock=clock) as store:
        train(store.table("t", 19, capacity=4, optimizer=rule), range(3))
    with es.Store(tmp_path / "custom", clock=clock) as store:
        table = store.table("t", optimizer=rule)
        store.commit()
        train(table, [99])
        store.rollback()
        train(table, range(3, 6))
        store.snapshot(tmp_path / "s")
        store.restore(tmp_path / "s")
        train(table, range(6, 9))
        with es.Store(clock=clock) as other:
            train(other.table("t", 19, optimizer=es.optim.Adagrad(0.1)), range(9))
            assert contents(table) == contents(other["t"])


def test_the_documented_struct_is_the_one_that_is_tested():
    source = (ROOT / "benchmarks/adagrad.c").read_text()
    assert source[source.index("#include") :] in (ROOT / "docs/custom-rules.md").read_text()


def test_a_c_rule_that_fails_changes_nothing(store, c_adagrad):
    table = store.table("t", 2, dtype="float64", optimizer=as_rule(c_adagrad, 0.1))
    with pytest.raises(ValueError, match="adagrad failed with status -1 for id 5"):
        table.update([5], table.lookup([5]))
    assert table.updates == 0


def note_start(vector, id, count, now, dim, scale):
    vector[0], vector[1], vector[2], vector[3] = id * scale, count, now, dim


def second_visit(count, sightings, last_seen, now, gap):
    return count > sightings and now - last_seen <= gap


def note_step(vector, grad, seen, history, step, count, last_seen, lr):
    seen[0], seen[1], seen[2] = step, count, last_seen
    history += lr * grad


RULES = {
    "initializer": es.init.Custom(note_start, params={"scale": 0.5}),
    "admission": es.admit.Custom(second_visit, params={"gap": 10}),
    "optimizer": es.optim.Custom(
        note_step, lr=2, state={"seen": 3, "history": "dim"}, initial_state={"history": 1}
    ),
}


def test_each_kind_of_rule_gets_what_it_names(store, clock):
    table = store.table("t", 4, capacity=1, dtype="float64", **RULES)
    assert not table.lookup([6, 6, 8]).any()
    clock.now += 10
    assert table.lookup([6]).tolist() == [[3, 3, 1010, 4]]
    clock.now += 1
    assert not table.lookup([8]).any()
    table.update([], [])
    table.update([6, 6], np.ones((2, 4)))
    assert (column(table, "seen", [6]), column(table, "history", [6])) == (
        [[2, 3, 1010]],
        [[5] * 4],
    )
    table.optimizer.lr = 0.5
    table.update([6], np.ones((1, 4)))
    assert column(table, "history", [6]) == [[5.5] * 4]


def test_only_names_are_stored_and_training_asks_for_them(path, clock, tmp_path):
    with es.Store(path, clock=clock) as store:
        store.table("t", 4, **RULES).assign([1], [[1, 2, 3, 4]])
        store.commit()
        store.snapshot(tmp_path / "s")
    assert not any(note_step.__code__.co_code in data for data in files_in(tmp_path).values())
    assert tools.export_table(tmp_path / "s", tmp_path / "out.parquet", with_state=True) == 1
    tools.import_table(tmp_path / "out.parquet", path, table="copy")
    with es.Store(path, clock=clock) as store:
        table = store["copy"]
        assert table.lookup([1], train=False).tolist() == [[1, 2, 3, 4]]
        for key, name in zip(RULES, ("note_start", "second_visit", "note_step"), strict=True):
            with pytest.raises(ValueError, match=f"needs the function '{name}'.*{key}=es"):
                table.update([1], table.lookup([1]))
            store.table("copy", **{key: RULES[key]})
        table.update([1], table.lookup([1]))
        assert table.updates == 1


def calls_python(vector, grad):
    vector[0] -= grad[0]
    vector[1] = inspect.getsource(grad)


def unknown_name(vector, grad):
    vector[0] -= grad[0]
    vector[1] = missing  # noqa: F821


def wrong_shape(vector, grad):
    vector[0] -= grad[0]
    vector[1] = grad[0, 1]


@pytest.mark.parametrize("function", [calls_python, unknown_name, wrong_shape])
def test_a_function_that_does_not_compile_is_reported_at_its_line(function):
    with pytest.raises(TypeError, match="does not compile") as caught:
        es.optim.Custom(function)
    line = function.__code__.co_firstlineno + 2
    assert f"{__file__}, line {line}: `vector[1] = " in str(caught.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: es.optim.Custom(lambda vector, g: None),
            "takes g, but may take only vector, grad",
        ),
        (lambda: es.optim.Custom(lambda vector, grad: vector - grad), "must return nothing"),
        (lambda: es.admit.Custom(lambda vector: True), "takes vector"),
        (lambda: es.admit.Custom(lambda count: None), "True or False"),
        (lambda: es.init.Custom(print), "plain Python function"),
        (lambda: es.init.Custom(None), "plain Python function"),
        (lambda: es.optim.Custom(adagrad, state={"count": 1}), "other than"),
        (lambda: es.optim.Custom(adagrad, state={"sum": 0}), "must be from 1"),
        (lambda: es.optim.Custom(adagrad, initial_state={"m": 1}), "must name arrays"),
        (lambda: es.optim.Custom(adagrad, state={"a": 1}, params={"a": 1}), "names both"),
    ],
)
def test_a_wrong_rule_is_refused_when_it_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def misbehave(vector, id, how):
    vector[0] += 1
    if id == 30_000:
        if how == 0:
            raise KeyError("my own")
        if how == 1:
            vector[len(vector)] = 0
        vector[1] = np.inf


def refuse(id):
    if id == 50_005:
        raise KeyError("my own")
    return id % 2 == 0


@pytest.mark.parametrize(
    ("how", "message"), [(0, "KeyError..my own"), (1, "IndexError"), (2, "overflows|not finite")]
)
def test_a_function_that_raises_or_overflows_changes_no_row(path, how, message):
    ids, params = np.arange(40_000), {"how": how}
    with es.Store(path, threads=3) as store:
        optimizer = es.optim.Custom(misbehave, params=params)
        table = store.table("t", 8, capacity=10_000, optimizer=optimizer)
        fresh = store.table("fresh", 8, initializer=es.init.Custom(misbehave, params=params))
        vectors = table.lookup(ids)
        store.table("t", admission=es.admit.Custom(refuse))
        store.commit()
        before = table.rows(ids)
        for call in (
            lambda: table.update(ids, vectors),
            lambda: table.transform(misbehave, params=params),
            lambda: fresh.lookup(ids),
        ):
            with pytest.raises(ValueError, match=f"^misbehave(?=.*id 30000).*({message})"):
                call()
        with pytest.raises(ValueError, match=r"refuse raised KeyError.*id 50005"):
            table.lookup([1, *range(50_000, 50_010)])
        assert table.rows(ids).equals(before)
        assert (len(table), len(fresh), store.changed_since_commit) == (40_000, 0, False)
        assert len(store._session.engine()._disk.families) == 2


def test_a_transform_reaches_every_tier_and_a_delta_holds_only_its_changes(store, clock, tmp_path):
    def tidy(vector, sum, id, limit):
        if id % 10 == 0:
            return es.DELETE
        if id < limit:
            vector[:], sum[:] = id, 7
        return None

    table = store.table("t", 3, capacity=300, optimizer=es.optim.Adagrad())
    table.lookup(range(1000))
    store.snapshot(tmp_path / "0")
    table.lookup([1, 10, 999])
    expected = {i: row for i, row in contents(table).items() if i % 10}
    for i in range(1, 10):
        expected[i] |= {"vector": [i] * 3, "sum": [7] * 3}
    clock.now += 50
    assert table.transform(tidy, params={"limit": 10})._asdict() == {"changed": 9, "deleted": 100}
    assert contents(table) == expected
    store.snapshot(tmp_path / "1", base=tmp_path / "0")
    assert tools.inspect(tmp_path / "1").size_bytes < tools.inspect(tmp_path / "0").size_bytes / 10
    store.restore(tmp_path / "1")
    assert contents(table) == expected
    with pytest.raises(TypeError, match=r"nothing, or es\.DELETE"):
        table.transform(lambda count: count > 5)


def rebinds(vector, grad, m, lr):
    grad = 2 * grad  # this one is only read, so it may be
    m = 0.9 * m + grad
    vector -= lr * m


def mixes_lengths(vector, grad, m):
    m += grad * grad


def fill(values, count):
    for j in range(count):
        values[j] = 7


decorated_fill = numba.njit(fill)


def test_slips_that_numba_lets_pass_are_refused(store):
    with pytest.raises(TypeError, match=r"rebinds m, .* write m\[:\]"):
        es.optim.Custom(rebinds, state={"m": "dim"})
    table = store.table("t", 4, optimizer=es.optim.Custom(mixes_lengths, state={"m": 1}))
    vectors = table.lookup([1, 2, 3])
    before = contents(table)
    with pytest.raises(ValueError, match="mixes lengths"):
        table.update([1, 2, 3], vectors)
    for overrun in (lambda vector: fill(vector, 9), lambda vector: decorated_fill(vector, 9)):
        with pytest.raises(ValueError, match="IndexError"):
            table.transform(overrun)
    with pytest.raises(ValueError, match="returned 3 for id 3"):
        table.transform(lambda id: id if id > 1 else 0)
    with pytest.raises(AttributeError, match="is fixed"):
        table.optimizer.state = {"m": 3}
    with pytest.raises(TypeError):
        table.optimizer.state["m"] = 3
    assert contents(table) == before


def test_a_helper_in_another_module_is_checked_and_frozen_too(store):
    package, helpers = types.ModuleType("package"), types.ModuleType("package.helpers")
    package.helpers, helpers.package = helpers, package
    helpers.fill, helpers.COUNT = decorated_fill, 1

    def rewrite(vector):
        package.helpers.fill(vector, package.helpers.COUNT)

    table = store.table("t", 2, initializer=es.init.Constant(0))
    table.lookup([1])
    table.transform(rewrite)
    helpers.COUNT = 3
    with pytest.raises(ValueError, match="IndexError"):
        table.transform(rewrite)
    assert table.lookup(1).tolist() == [7, 0]
    assert helpers.fill is decorated_fill


LIMIT = 100


def test_a_transform_sees_todays_globals_and_closures(store, monkeypatch):
    def prune(id):
        return es.DELETE if id >= LIMIT + extra[0] else None

    table, extra = store.table("t", 1), np.zeros(1)
    table.lookup(range(10))
    assert table.transform(prune).deleted == 0
    monkeypatch.setitem(globals(), "LIMIT", 8)
    assert table.transform(prune).deleted == 2
    extra[0] = -3
    assert table.transform(prune).deleted == 3


def test_one_lambda_does_not_stand_in_for_another(store):
    table = store.table("t", 1, admission=es.admit.Custom(lambda count: count >= 5))
    store.commit()
    store.table("t", admission=es.admit.Custom(lambda count: count >= 1))
    store.rollback()
    with pytest.raises(ValueError, match="needs the function 'lambda_"):
        table.lookup([1])


def is_odd(number):
    return number % 2 == 1


def is_even(number):
    return number % 2 == 0


def calling(helper):
    return lambda id: helper(id) > 0


def wrapping(helper):
    def wrapper(number):
        return helper(number)

    return wrapper


def calling_member(module):
    return lambda id: module.test(id)


def module_with(test):
    module = types.ModuleType("helpers")
    module.test = test
    return module


LOOKALIKES = {
    "global": (lambda id: is_odd(id), lambda id: is_even(id)),
    "attribute": (lambda id: np.sin(id) > 0, lambda id: np.cos(id) > 0),
    "argument": (lambda id: id > 1, lambda count: count > 1),
    "nested code": (lambda id: (lambda x: x > 1)(id), lambda id: (lambda x: x < 1)(id)),
    "string": (lambda id: str(id) == "1", lambda id: str(id) == "2"),
    "tuple": (lambda id: id in (1, 2), lambda id: id in (1, 3)),
    "captured function": (calling(is_odd), calling(is_even)),
    "captured library function": (calling(math.sin), calling(math.cos)),
    "captured lambda": (calling(lambda x: x + 1), calling(lambda x: x - 1)),
    "captured closure": (calling(wrapping(is_odd)), calling(wrapping(is_even))),
    "captured module": [calling_member(module_with(numba.njit(f))) for f in (is_odd, is_even)],
}


@pytest.mark.parametrize("difference", LOOKALIKES)
def test_lambdas_with_the_same_bytecode_are_told_apart(store, difference):
    first, second = LOOKALIKES[difference]
    assert first.__code__.co_code == second.__code__.co_code
    table = store.table("t", 1, admission=es.admit.Custom(first))
    store.commit()
    store.table("t", admission=es.admit.Custom(second))
    assert store.changed_since_commit
    store.rollback()
    with pytest.raises(ValueError, match="needs the function 'lambda_"):
        table.lookup([1])


def test_a_lambda_has_the_same_name_in_every_process():
    script = """
        import os, sys, emberstore as es
        from emberstore._rules.custom import _name_of, checked_function
        if sys.argv[1] == "2":  # These globals only share their names with attributes below.
            import random
            from random import uniform
        LIMIT = os.getpid()
        def helper(word):
            return word in {"a", "b", "c", "d"}
        rule = lambda key: helper("a") and es.random.uniform(key, 0) < LIMIT
        print(_name_of(checked_function("rule", rule)))  # Compiling a set would take seconds.
    """
    names = {run_python(script, seed, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}
    assert len(names) == 1


def released_name(function):
    """The name that release 0.1.0 gave to a lambda."""
    numbers = [c for c in function.__code__.co_consts if isinstance(c, int | float)]
    return f"lambda_{zlib.crc32(function.__code__.co_code + repr(numbers).encode()):08x}"


def test_a_lambda_still_trains_a_table_that_holds_its_released_name(path, tmp_path):
    odd, even = LOOKALIKES["global"]
    with es.Store(path) as store:
        store.table("t", 1, admission=es.admit.Custom(odd, name=released_name(odd)))
        store.commit()
        store.snapshot(tmp_path / "s")
    with es.Store(path, read_only=True) as store:
        store.table("t", admission=es.admit.Custom(odd))
    with es.Store(path) as store:
        table = store.table("t", admission=es.admit.Custom(odd))
        assert not store.changed_since_commit
        for go_back in (store.rollback, lambda: store.restore(tmp_path / "s")):
            go_back()
            table.lookup([1, 2])
            assert list(contents(table)) == [1]
        store.commit()  # From here on the store knows which lambda it is.
        store.table("t", admission=es.admit.Custom(even))
        store.rollback()
        with pytest.raises(ValueError, match="needs the function 'lambda_"):
            table.lookup([1])


def test_a_function_may_suit_one_dtype_only(store):
    swap = np.array([[0.0, 1], [1, 0]])

    def step(vector, grad):
        vector -= swap @ grad

    rules = {"initializer": es.init.Constant(), "optimizer": es.optim.Custom(step)}
    wide, narrow = (store.table(dtype, 2, dtype=dtype, **rules) for dtype in ("float64", "float32"))
    wide.update([1], wide.lookup([1]) + np.array([1, 2]))
    assert wide.lookup(1).tolist() == [-2, -1]
    with pytest.raises(TypeError, match=r"does not compile.*swap @ grad"):
        narrow.update([1], [[1, 2]])
