"""What is special to TensorFlow and Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import emberstore as es
from emberstore.nn import NotSteppedWarning
from tests.nn.adapters.tensorflow import WARNINGS, nn
from tests.nn.only.support import (
    DIM,
    IDS,
    ROWS,
    START,
    TARGETS,
    example,
    figures,
    filled,
    matrix,
    moved,
    run_the_manual,
    spilled,
)
from tests.support import EDGE_IDS, contents

pytestmark = [pytest.mark.filterwarnings(rule) for rule in WARNINGS]
SGD, Scaler = keras.optimizers.SGD, keras.optimizers.LossScaleOptimizer


def dense():
    return keras.layers.Embedding(ROWS, DIM, weights=START)


def head():
    start = keras.initializers.RandomNormal(stddev=0.3, seed=0)
    return keras.layers.Dense(1, kernel_initializer=start)


def sequential(embedding):
    ids = keras.Input((3,), dtype="int64")
    return keras.Sequential([ids, embedding, keras.layers.Flatten(), head()])


class Subclassed(keras.Model):
    """Its `call` has no `training`, so `fit` tells the layers nothing."""

    def __init__(self, *embeddings):
        super().__init__()
        self.embeddings, self.head = list(embeddings), head()

    def call(self, ids):
        return self.head(sum(tf.reduce_sum(layer(ids), axis=1) for layer in self.embeddings))


def fit(model, optimizer=None, targets=TARGETS, **options):
    model.compile(optimizer or SGD(0.1), "mse", **options)
    return model.fit(IDS, targets, batch_size=8, shuffle=False, verbose=0).history["loss"]


def assert_alike(table, ours, reference, theirs):
    assert len(moved(table)) > ROWS / 2
    assert_allclose(matrix(table), reference.get_weights()[0], atol=1e-5)
    assert_allclose(ours.predict(IDS, verbose=0), theirs.predict(IDS, verbose=0), atol=1e-5)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (sequential, {}),
        (sequential, {"run_eagerly": True}),
        (sequential, {"steps_per_execution": 4}),
        (Subclassed, {}),
        (Subclassed, {"run_eagerly": True}),
    ],
)
def test_fit_trains_the_table_as_it_does_an_embedding(store, build, options):
    table, reference = filled(store), dense()
    ours, theirs = build(nn.Embedding(table)), build(reference)
    assert fit(ours, **options) == pytest.approx(fit(theirs), rel=1e-5)
    assert table.updates == 8
    before = table.state_token
    ours.evaluate(IDS + 500, TARGETS, verbose=0)
    assert_alike(table, ours, reference, theirs)
    assert table.state_token == before
    assert sum(row["count"] for row in contents(table).values()) == IDS.size


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: SGD(0.1, loss_scale_factor=128.0),
        lambda: SGD(0.1, gradient_accumulation_steps=4),
        lambda: Scaler(SGD(0.1), dynamic_growth_steps=2),
    ],
    ids=["fixed scale", "accumulation", "scaler"],
)
def test_fit_heeds_the_optimizers_scale_and_accumulation(store, optimizer):
    table, reference = filled(store), dense()
    ours, theirs = sequential(nn.Embedding(table)), sequential(reference)
    fit(ours, optimizer())
    # Keras cannot accumulate the slices that its own layer gives, so that gets larger batches.
    batch_size = 8 * (optimizer().gradient_accumulation_steps or 1)
    theirs.compile(SGD(0.1), "mse")
    theirs.fit(IDS, TARGETS, batch_size=batch_size, shuffle=False, verbose=0)
    assert_alike(table, ours, reference, theirs)
    assert table.updates == len(IDS) / batch_size


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_scaler_skips_just_the_steps_that_overflow(store, eagerly):
    table, reference, targets = filled(store), dense(), TARGETS.copy()
    targets[[0, 24]] = np.inf  # the first step, and one just after the scale has doubled
    ours, theirs = sequential(nn.Embedding(table)), sequential(reference)
    fit(ours, Scaler(SGD(0.1), dynamic_growth_steps=2), targets, run_eagerly=eagerly)
    theirs.compile(SGD(0.1), "mse")
    kept = np.r_[8:24, 32:64]
    theirs.fit(IDS[kept], TARGETS[kept], batch_size=8, shuffle=False, verbose=0)
    assert_alike(table, ours, reference, theirs)


@pytest.mark.parametrize(
    "optimizer",
    [lambda: Scaler(SGD(gradient_accumulation_steps=2)), lambda: SGD(use_ema=True)],
    ids=["scaler with accumulation", "moving average"],
)
def test_optimizers_that_a_table_cannot_follow_are_refused(store, optimizer):
    with pytest.raises(ValueError, match="table 't' cannot train"):
        fit(sequential(nn.Embedding(filled(store))), optimizer())


def test_a_mixed_policy_gives_its_type_and_trains(store):
    table = filled(store)
    layer = nn.Embedding(table, dtype="mixed_bfloat16")
    assert layer(IDS).dtype == tf.bfloat16
    fit(sequential(layer))
    assert table.updates == 8


def test_fit_steps_a_shared_table_once_and_a_frozen_one_never(store):
    tables = [filled(store, name, optimizer=es.optim.AdamW(0.1)) for name in ("shared", "frozen")]
    frozen = nn.Embedding(tables[1], trainable=False)
    model = Subclassed(nn.Embedding(tables[0]), nn.Embedding(tables[0]), frozen)
    fit(model, keras.optimizers.AdamW(global_clipnorm=1.0))
    assert [table.updates for table in tables] == [8, 0]
    assert not moved(tables[1])
    frozen.trainable = True
    fit(model, keras.optimizers.AdamW(global_clipnorm=1.0))
    assert [table.updates for table in tables] == [16, 8]


def test_a_nan_in_one_table_stops_an_optimizers_step_for_all(store):
    tables = [filled(store, name) for name in "ab"]
    layers, optimizer = [nn.Embedding(table) for table in tables], SGD()
    anchors = [layer.trainable_weights[0] for layer in layers]

    @tf.function
    def step(factor):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layers[0](IDS) + layers[1](IDS) * factor)
        optimizer.apply(tape.gradient(loss, anchors), anchors)

    with pytest.raises(tf.errors.OpError, match="table 'b' must be finite"):
        step(tf.constant(np.nan))
    assert [table.updates for table in tables] == [0, 0]
    step(tf.constant(1.0))
    assert [table.updates for table in tables] == [1, 1]


@pytest.mark.parametrize("bag", [False, True])
def test_a_function_of_any_batch_size_has_static_shapes_and_trains_as_eager_does(store, bag):
    def train(name, wrap):
        table = filled(store, name, optimizer=es.optim.Adagrad(0.1))
        layer, top = (nn.EmbeddingBag if bag else nn.Embedding)(table), head()
        optimizer = nn.TableOptimizer(layer)

        def step(ids):
            for part in (ids[:2], ids[2:]):
                with tf.GradientTape() as tape:
                    vectors = layer(part, training=True)
                    loss = tf.reduce_sum(tf.tanh(top(vectors)))
                tape.gradient(loss, layer.trainable_weights)
            assert vectors.shape[1:] == ([DIM] if bag else [3, DIM])
            optimizer.step()
            with tf.GradientTape() as tape:
                discarded = layer(ids, training=True)
            tape.gradient(discarded, layer.trainable_weights)
            optimizer.zero_grad()

        step = wrap(step)
        for size in (5, 30, 9):
            step(tf.constant(IDS[:size]))
        assert table.updates == 3
        return matrix(table)

    traced = tf.function(input_signature=[tf.TensorSpec([None, 3], tf.int64)])
    assert_allclose(train("graph", traced), train("eager", lambda step: step), atol=1e-6)


def test_a_tape_outside_a_function_reaches_the_table_or_says_why_not(store):
    table = filled(store)
    layer = nn.Embedding(table)
    optimizer = nn.TableOptimizer(layer)

    def learn(function):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(function(tf.constant([3])))
        tape.gradient(loss, layer.trainable_weights)
        optimizer.step()

    traced_for_evaluation = tf.function(lambda ids: layer(ids), autograph=False)
    traced_for_evaluation(tf.constant([3]))
    with pytest.warns(NotSteppedWarning, match="'t'.*training=True"):
        learn(traced_for_evaluation)
    assert table.updates == 0
    learn(tf.function(lambda ids: layer(ids), autograph=False))
    assert moved(table) == [3]


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_asking_a_tape_twice_for_one_loss_is_told(store, wrap):
    layer, scale = nn.Embedding(filled(store)), tf.Variable(1.0)
    tables = nn.TableOptimizer(layer)

    def learn(between, other_loss):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(layer(tf.constant([1]), training=True) * scale)
            second = loss * 2 if other_loss else loss
        tape.gradient(loss, [scale])
        between()
        tape.gradient(second, layer.trainable_weights)
        tables.step()

    wrap(learn)(tables.zero_grad, False)
    wrap(learn)(lambda: None, True)
    assert_allclose(matrix(layer.table)[1], START[1] - 0.4, atol=1e-6)
    with pytest.warns(RuntimeWarning, match="'t' got one gradient twice"):
        wrap(learn)(lambda: None, False)


def test_a_step_with_a_loss_scale(store):
    table = filled(store)
    layer = nn.Embedding(table)
    optimizer = nn.TableOptimizer(layer)

    @tf.function
    def learn(factor):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(layer(tf.constant([5, 3])), [1])) * factor
        tape.gradient(loss, layer.trainable_weights)
        return optimizer.step(loss_scale=1024)

    assert not learn(tf.constant(np.inf))
    assert not moved(table)
    assert learn(tf.constant(1024.0))
    assert moved(table) == [3]
    assert_allclose(matrix(table)[3], START[3] - 0.1)


def test_a_v1_graph_trains_in_a_session(store):
    table = filled(store)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        layer, ids = nn.Embedding(table), tf.compat.v1.placeholder(tf.int64, [None])
        loss = tf.reduce_sum(layer(ids, training=True))
        with tf.control_dependencies(tf.gradients(loss, [layer.anchor.value])):
            step = nn.TableOptimizer(layer).step()
        session.run(tf.compat.v1.global_variables_initializer())
        assert session.run(loss, {ids: [1]}) == pytest.approx(START[1].sum())
        session.run(step, {ids: [2, 2]})
    assert moved(table) == [2]
    assert_allclose(matrix(table)[2], START[2] - 0.2)


def test_ragged_ids_of_any_depth(store):
    table, ids = filled(store), tf.ragged.constant([[[1, 2], []], [[3]]])
    vectors = nn.Embedding(table)(ids)
    assert vectors.to_list() == [[START[[1, 2]].tolist(), []], [START[[3]].tolist()]]
    weights = ids.with_flat_values(tf.constant([1.0, 0.0, 2.0]))
    bags = nn.EmbeddingBag(table, "sum")(ids, weights=weights)
    assert bags.to_list() == [[START[1].tolist(), [0] * DIM], [(2 * START[3]).tolist()]]


@pytest.mark.parametrize("form", ["ragged", "sparse"])
def test_fit_takes_ragged_and_sparse_bags(store, form):
    lists = tf.RaggedTensor.from_tensor(IDS, lengths=np.arange(len(IDS)) % 4)
    table, rows = filled(store), tf.Variable(START)
    ids = keras.Input((None,), dtype="int64", **{form: True})
    model = keras.Model(ids, nn.EmbeddingBag(table, "sqrtn")(ids))
    model.compile(SGD(), "mse")
    bags, targets = lists if form == "ragged" else lists.to_sparse(), START[IDS[:, 0] - 1]
    model.fit(tf.data.Dataset.from_tensors((bags, targets)), shuffle=False, verbose=0)
    with tf.GradientTape() as tape:
        pooled = tf.nn.safe_embedding_lookup_sparse(rows, lists.to_sparse(), combiner="sqrtn")
        loss = tf.reduce_mean((pooled - targets) ** 2)
    expected = START - 0.1 * tf.convert_to_tensor(tape.gradient(loss, rows))
    assert_allclose(matrix(table), expected, atol=1e-6)
    assert moved(table)


def test_extreme_ids_pass_through_fit(store):
    table = store.table("t", DIM, optimizer=es.optim.SGD(0.1))
    model = Subclassed(nn.Embedding(table))
    model.compile(SGD(), "mse")
    model.fit(np.array([EDGE_IDS]), np.ones((1, 1)), verbose=0)
    assert set(contents(table)) == set(EDGE_IDS)


def test_padding_can_be_masked(store):
    layer = nn.Embedding(filled(store, padding_id=2**40), mask_padding=True)
    means = keras.layers.GlobalAveragePooling1D()(layer(np.array([[1, 2**40, 2**40]])))
    assert_allclose(means, START[[1]])
    with pytest.raises(ValueError, match="'other' has none"):
        nn.Embedding(filled(store, "other"), mask_padding=True)


def test_bad_inputs_are_refused(store):
    table = store.table("t", DIM)
    bag, ids = nn.EmbeddingBag(table), tf.ragged.constant([[1, 2], [3]])
    other = tf.ragged.constant([[1.0], [1.0, 1.0]])
    for error, message, call in [
        (ValueError, "in the same places", lambda: bag(ids, weights=other, training=True)),
        (
            tf.errors.OpError,
            "the same places",
            tf.function(lambda: bag(ids, weights=other), autograph=False),
        ),
        (ValueError, "the same places", lambda: bag(ids.to_sparse(), None, other.to_sparse())),
        (TypeError, "must be a RaggedTensor", lambda: bag(ids, weights=tf.ones(3))),
        (TypeError, "must be dense", lambda: bag(ids.to_tensor(), weights=other)),
        (ValueError, "only with flat ids", lambda: bag(ids, tf.constant([0, 3]))),
        (ValueError, "has its own", lambda: bag(other.to_sparse(), None, other.to_sparse())),
        (TypeError, "to an EmbeddingBag", lambda: nn.Embedding(table)(ids.to_sparse())),
        (TypeError, 'dtype="int64"', lambda: bag(keras.Input((3,)))),
        (TypeError, "not its weights", lambda: nn.TableOptimizer(bag.weights)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert len(table) == 0


def test_xla_is_turned_off(store):
    table = filled(store)
    with pytest.warns(UserWarning, match="jit_compile=False"):
        fit(sequential(nn.Embedding(table)), jit_compile=True)
    assert table.updates == 8


def test_a_dataset_can_prefetch(store, monkeypatch):
    layer, announced = nn.EmbeddingBag(filled(store)), []
    monkeypatch.setattr(layer.table, "prefetch", lambda ids: announced.append(ids.tolist()))

    def announce(ids):
        layer.prefetch(ids)
        return ids

    batches = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1, 2], [], [3]])).batch(2)
    assert len(list(batches.map(announce))) == 2
    assert announced == [[1, 2], [3]]


@pytest.mark.filterwarnings("ignore:Skipping nested container")  # beside any error in loading
def test_a_saved_model_loads_beside_its_table_and_no_other(path, tmp_path):
    file = tmp_path / "model.keras"
    with es.Store(path) as store:
        ids = keras.Input((3,), dtype="int64")
        model = keras.Model(ids, head()(nn.EmbeddingBag(filled(store), "sqrtn")(ids)))
        fit(model, keras.optimizers.Adam())
        model.save(file)
        expected = model.predict(IDS, verbose=0)
    with pytest.raises(ValueError, match=r"table 't'.*load_model\(filepath, store\)"):
        keras.saving.load_model(file)
    with es.Store() as empty:
        with pytest.raises(ValueError, match="table 't', which the store does not have"):
            nn.load_model(file, empty)
        empty.table("t", DIM)
        with pytest.raises(ValueError, match="table 't' is not in the state"):
            nn.load_model(file, empty)
    with es.Store(path) as store:
        model = nn.load_model(file, store)
        assert_array_equal(model.predict(IDS, verbose=0), expected)
        model.fit(IDS, TARGETS, batch_size=64, verbose=0)
        assert store["t"].updates == 9


@pytest.mark.parametrize("checkpoint", [False, True])
def test_saved_weights_load_only_at_the_tables_state(store, tmp_path, checkpoint):
    model, file = sequential(nn.Embedding(filled(store))), str(tmp_path / "m.weights.h5")
    fit(model)
    store.commit()
    expected = model.predict(IDS, verbose=0)
    (tf.train.Checkpoint(model).write if checkpoint else model.save_weights)(file)
    load = tf.train.Checkpoint(model).read if checkpoint else model.load_weights
    fit(model)
    with pytest.raises((RuntimeError, ValueError), match="table 't' is not in the state"):
        load(file)
    if not checkpoint:
        with pytest.warns(UserWarning, match="table 't' is not in the state"):
            load(file, skip_mismatch=True)
    store.rollback()
    load(file)
    assert_array_equal(model.predict(IDS, verbose=0), expected)


def test_set_weights_does_not_step(store):
    table = filled(store)
    layer = nn.Embedding(table)
    with tf.GradientTape() as tape:
        vectors = layer(IDS)
    tape.gradient(vectors, layer.trainable_weights)
    layer.set_weights([np.float32(1)])
    assert table.updates == 0
    nn.TableOptimizer(layer).step()
    assert table.updates == 1


@pytest.mark.parametrize("save", [keras.Model.export, tf.saved_model.save])
def test_a_savedmodel_is_refused(store, tmp_path, save):
    model = sequential(nn.Embedding(filled(store)))
    model(IDS)
    with pytest.raises(TypeError, match=r"table 't'.*SavedModel"):
        save(model, str(tmp_path / "exported"))


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_the_manual("Keras and TensorFlow")


def test_the_example_learns(run):
    report = run(example("keras_factorization"), "--ratings", 20_000, "--epochs", 3)
    error, baseline = figures(report["Held-out RMSE"])
    assert error < 0.85 * baseline
    assert spilled(report["Items"])


def test_set_weights_says_that_it_leaves_a_table_which_has_moved(store):
    model = sequential(nn.Embedding(filled(store)))
    weights = model.get_weights()
    model.set_weights(weights)
    fit(model)
    with pytest.warns(UserWarning, match="does not take table 't' back.*rollback"):
        model.set_weights(weights)


def test_early_stopping_takes_the_tables_back_with_the_dense_weights(store, path):
    table, reference, other = filled(store), dense(), filled(store, "other")
    store.commit()
    ours, theirs = sequential(nn.Embedding(table)), sequential(reference)
    for model in (ours, theirs):

        def score(epoch, logs):
            logs["score"] = [3, 1, 2, 4, 0][epoch]
            other.delete([epoch])

        stopping = keras.callbacks.EarlyStopping(
            "score", 0, 2, mode="min", restore_best_weights=True
        )
        model.compile(SGD(0.1), "mse")
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=score), stopping]
        model.fit(IDS, TARGETS, 8, epochs=5, shuffle=False, verbose=0, callbacks=callbacks)
        assert stopping.stopped_epoch == 3
        assert (table.updates, len(other)) == (16, ROWS - 4)
        stopping.best_weights = None
    assert_alike(table, ours, reference, theirs)
    assert list(path.parent.iterdir()) == [path]
    store.rollback()  # The user's last commit still stands.
    assert not moved(table)


@pytest.mark.parametrize("case", ["several optimizers", "resumed"])
def test_tables_skip_an_overflow_together_with_the_rest(store, case):
    def train(layers, targets, kept=slice(None)):
        model = Subclassed(*layers)
        model(IDS[:1])
        first, others = SGD(0.1), SGD(0.1)
        own = layers[0].weights[0]
        inner = keras.optimizers.MultiOptimizer(lambda v: first if v is own else others)
        scaler = Scaler(inner if case == "several optimizers" else first, initial_scale=4.0)
        if case == "resumed":  # as loaded from a run whose scale had grown
            scaler.build(model.trainable_weights)
            scaler.dynamic_scale.assign(64.0)
            scaler.iterations.assign(100)
        model.compile(scaler if targets is not TARGETS else SGD(0.1), "mse")
        model.fit(IDS[kept], targets[kept], batch_size=8, shuffle=False, verbose=0)

    tables, references, targets = (
        [filled(store, n) for n in "ab"],
        [dense(), dense()],
        TARGETS.copy(),
    )
    targets[[0, 24]] = np.inf
    train([nn.Embedding(table) for table in tables], targets)
    train(references, TARGETS, np.r_[8:24, 32:64])
    for table, reference in zip(tables, references, strict=True):
        assert_allclose(matrix(table), reference.get_weights()[0], atol=1e-5)


def test_a_step_needs_no_value_in_the_anchors_gradient(store):
    layer = nn.Embedding(table := filled(store))
    with tf.GradientTape() as tape:
        vectors = layer(IDS)
    grads = tape.gradient(vectors, layer.trainable_weights)
    SGD().apply([tf.cast(tf.cast(g, "float16"), "float32") for g in grads], layer.trainable_weights)
    assert table.updates == 1


def test_ftrl_matches_with_the_arguments_that_the_migration_page_gives(store):
    rule = es.optim.Ftrl(lr=0.1, beta=0.5, l1=0.01, l2=2 * 0.3)
    table, weight = filled(store, optimizer=rule), keras.Variable(START)
    options = {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.3, "beta": 0.5}
    theirs = keras.optimizers.Ftrl(0.1, initial_accumulator_value=0, **options)
    for grads in np.random.default_rng(0).normal(size=(3, ROWS, DIM)).astype(np.float32):
        table.update(np.arange(ROWS), grads)
        theirs.apply([tf.constant(grads)], [weight])
    assert_allclose(matrix(table), weight.numpy(), atol=1e-5)
