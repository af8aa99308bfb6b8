"""The mxrec front: its optimizer and its saver."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from numpy.testing import assert_allclose, assert_array_equal

import emberstore as es
from emberstore.compat import mxrec
from tests.compat import mxrec_support
from tests.compat.mxrec_support import read, table_of, v1
from tests.support import contents, flip_bit

start, sess = mxrec_support.start, mxrec_support.sess
START = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)


def filled(name="t", **options):
    table = table_of(name, **options)
    table.table.assign(range(10), START)
    return table


def matrix(table):
    return table.table.lookup(range(10), train=False)


def train_op_of(table, **settings):
    loss = tf.reduce_sum(tf.sin(mxrec.embedding_lookup(table, tf.range(10))))
    return mxrec.AdamWOptimizer(**settings).minimize(loss)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((), (0.01, (0.9, 0.999), 1e-6, 0.004)),
        ((0.1, 0.3, 0.5, 0.7, 0.2), (0.1, (0.5, 0.7), 0.2, 0.3)),
    ],
)
def test_two_lookups_give_one_summed_step_of_standard_adamw(sess, ours, theirs):
    table, first, second = filled(), [[0, 1, 2], [3, 4, 4]], [4, 5, 6, 7, 8, 0]
    one, other = (mxrec.embedding_lookup(table, ids) for ids in (first, second))
    mxrec.embedding_lookup(table, v1.placeholder(tf.int64))  # for evaluation, and never fed
    loss = tf.reduce_sum(tf.sin(one)) + tf.reduce_sum(tf.gather(other, [0, 0, 1, 2, 3, 4]) ** 2)
    embeddings = mxrec.get_sparse_embedding()
    assert len(embeddings) == 3
    grads = tf.gradients(loss, embeddings)
    train_op = mxrec.AdamWOptimizer(*ours).apply_gradients(zip(grads, embeddings, strict=True))

    weight = torch.tensor(START[:9], requires_grad=True)
    reference = torch.optim.AdamW([weight], *theirs)
    for _ in range(5):
        sess.run(grads[0])  # which must leave nothing behind
        sess.run(train_op)
        reference.zero_grad()
        sines = weight[torch.tensor(first)].sin().sum()
        (sines + weight[[4, 4, 5, 6, 7, 8]].square().sum()).backward()
        reference.step()
    assert table.table.updates == 5
    assert_allclose(matrix(table)[:9], weight.detach().numpy(), atol=1e-6)
    assert_array_equal(matrix(table)[9], START[9])


def test_the_gradients_that_are_given_are_applied(sess):
    table = table_of(initializer=tf.ones_initializer())
    vectors = mxrec.embedding_lookup(table, [3])
    optimizer = mxrec.AdamWOptimizer(0.25, weight_decay=0.0)
    sess.run(optimizer.apply_gradients([(tf.constant([[1.0, -1, 0, 0]]), vectors)]))
    assert_allclose(read(sess, table, [3]), [[0.75, 1.25, 1, 1]], atol=1e-5)


def test_a_rate_may_be_a_tensor_that_follows_the_global_step(sess):
    table, step = filled(), v1.train.create_global_step()
    rate = v1.train.piecewise_constant(step, [0], [0.5, 0.125])
    loss = tf.reduce_sum(mxrec.embedding_lookup(table, tf.range(10)))
    train_op = mxrec.AdamWOptimizer(rate, weight_decay=0.0).minimize(loss, step)
    sess.run(v1.global_variables_initializer())
    sess.run(train_op)
    sess.run(train_op)
    assert sess.run(step) == 2
    assert_allclose(matrix(table), START - 0.625, atol=1e-5)


def test_a_gradient_that_is_not_finite_changes_no_table(sess):
    good, bad, scale = filled("a"), filled("b"), v1.placeholder(tf.float32, [])
    one, other = (tf.reduce_sum(mxrec.embedding_lookup(table, [1])) for table in (good, bad))
    train_op = mxrec.AdamWOptimizer().minimize(one + scale * other)
    with pytest.raises(tf.errors.OpError, match="finite"):
        sess.run(train_op, {scale: np.inf})
    assert_array_equal([matrix(good), matrix(bad)], [START, START])
    sess.run(train_op, {scale: 1})
    assert (good.table.updates, bad.table.updates) == (1, 1)


def test_wrong_uses_of_the_optimizer(sess):
    vectors, optimizer = mxrec.embedding_lookup(table_of(), [1, 2]), mxrec.AdamWOptimizer()
    with pytest.raises(ValueError, match="no table would train"):
        optimizer.apply_gradients([(None, vectors)])
    with pytest.raises(TypeError, match="get_sparse_embedding"):
        optimizer.apply_gradients([(tf.ones([]), tf.Variable(1.0))])
    with pytest.raises(ValueError, match="its own embedding"):
        optimizer.apply_gradients([(tf.ones([3, 4]), vectors)])
    for name, value in [("learning_rate", -1), ("beta_1", 1), ("epsilon", tf.ones([2]))]:
        with pytest.raises(ValueError, match=name):
            mxrec.AdamWOptimizer(**{name: value})
    with tf.Graph().as_default():
        assert mxrec.get_sparse_embedding() == []


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_training_goes_on_after_a_load_as_if_unbroken(sess, start, tmp_path, optimizer_first):
    table = filled(max_cold_secs=100)
    train_op = train_op_of(table)
    sess.run(train_op)
    mxrec.EmbeddingTableSaver([table]).save(sess, tmp_path, 1)
    sess.run(train_op)
    unbroken = contents(table.table)

    start()
    table = table_of(max_cold_secs=5, device_vocabulary_size=3)
    train_op = train_op_of(table) if optimizer_first else None
    mxrec.EmbeddingTableSaver([table]).load(sess, tmp_path, 1)
    sess.run(train_op or train_op_of(table))
    assert contents(table.table) == unbroken
    assert (table.table.max_cold_secs, table.table.capacity) == (5, 3)


def test_a_narrow_table_of_the_store_trains_saves_and_serves(sess, start, path, tmp_path):
    store = start(path=path)
    store.table("t", 4, dtype="float16")
    saver = mxrec.EmbeddingTableSaver([table := filled()])
    sess.run(train_op_of(table))
    saver.save(sess, tmp_path, 0)
    saver.load(sess, tmp_path, 0)
    assert (table.table.precision, table.table.updates) == ("float16", 1)
    trained = matrix(table)
    store.restore(tmp_path / "sparse-0", dtype="int8")
    store.commit()
    start(path=path, read_only=True)
    assert_allclose(read(sess, table_of(), range(10)), trained, atol=0.01)


def test_a_table_saved_before_any_step_trains_after_its_load(sess, tmp_path):
    table = filled()
    saver, train_op = mxrec.EmbeddingTableSaver([table]), train_op_of(table)
    saver.save(sess, tmp_path, 0)
    sess.run(train_op)
    once = matrix(table)
    saver.load(sess, tmp_path, 0)
    assert_array_equal(matrix(table), START)
    sess.run(train_op)
    assert_array_equal(matrix(table), once)


@pytest.mark.parametrize(("limit", "kept"), [(10, [2, 3]), (0, [1, 2, 3]), (None, [1, 2, 3])])
def test_cold_ids_are_deleted_at_save(sess, clock, tmp_path, limit, kept):
    table = table_of(max_cold_secs=limit)
    saver = mxrec.EmbeddingTableSaver([table])
    saver.save(sess, tmp_path, 0)
    for row_id, idle in [(1, 1), (2, 10), (3, 0)]:
        read(sess, table, [row_id])
        clock.now += idle
    with pytest.raises(FileExistsError, match="never overwritten"):
        saver.save(sess, tmp_path, 0)
    assert len(table.table) == 3
    saver.save(sess, tmp_path, 1)
    assert sorted(contents(table.table)) == kept
    with es.Store() as other:
        other.restore(tmp_path / "sparse-1")
        assert sorted(contents(other["t"])) == kept


def test_the_limits_of_the_saver(sess, tmp_path):
    saver = mxrec.EmbeddingTableSaver([table := table_of()])
    for call in (saver.save, saver.load):
        for step in (0, 2**32 - 1):
            call(sess, tmp_path, step)
        for step in (-1, 2**32, 1.0, None):
            with pytest.raises((TypeError, ValueError), match="global_step"):
                call(sess, tmp_path, step)
        with pytest.raises(TypeError, match="sess"):
            call(None, tmp_path, 0)
    with pytest.raises(FileNotFoundError, match=r"saved steps are \[0, 4294967295\]"):
        saver.load(sess, tmp_path, 5)
    for tables in ([], table, ["t"]):
        with pytest.raises((TypeError, ValueError), match="emb_tables"):
            mxrec.EmbeddingTableSaver(tables)


def test_a_refused_load_changes_nothing(sess, start, tmp_path):
    mxrec.EmbeddingTableSaver([filled("a"), filled("b"), filled("c")]).save(sess, tmp_path, 0)
    flip_bit(next(tmp_path.glob("sparse-0/*-c-rows-*")))
    start()
    first = table_of("a")
    for other, error, cause in [
        (table_of("b", 5), ValueError, "dimension 5"),
        (table_of("c"), es.CorruptionError, "c-rows"),
        (table_of("d"), ValueError, "no table 'd'"),
    ]:
        with pytest.raises(error, match=cause):
            mxrec.EmbeddingTableSaver([first, other]).load(sess, tmp_path, 0)
    assert len(first.table) == 0


def test_a_store_with_a_path_opens_at_its_last_save(sess, start, path, tmp_path):
    start(path=path)
    table = filled()
    mxrec.EmbeddingTableSaver([table]).save(sess, tmp_path / "saved", 7)
    sess.run(train_op_of(table))
    assert start(path=path, read_only=True).step == 7
    table = table_of()
    assert_array_equal(read(sess, table, range(11)), [*START, np.zeros(4)])
    with pytest.raises(es.ReadOnlyError):
        train_op_of(table)
