"""The mxrec front: its file, its tables' limits, and lookups."""

import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow.python.ops import init_ops_v2

import emberstore as es
from emberstore.compat import mxrec
from tests.compat import mxrec_support
from tests.compat.mxrec_support import TOML, read, table_of, v1
from tests.support import EDGE_IDS

start, sess = mxrec_support.start, mxrec_support.sess
ORIGINAL = TOML.read_text().partition("[emberstore]")[0]


def test_a_file_of_mxrecs_own_gives_a_scratch_store(start, tmp_path):
    (file := tmp_path / "a.toml").write_text(ORIGINAL.replace("INFO", "ERROR") + "[model]\nx = 1")
    store = start(file)
    assert logging.getLogger("emberstore").level == logging.ERROR
    assert store.path.exists()
    with pytest.raises(RuntimeError, match="called already"):
        mxrec.init(file)
    store.close()
    assert not store.path.exists()
    with pytest.raises(RuntimeError, match=r"mxrec\.init"):
        table_of()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_store_has_a_section(start, tmp_path, encoding):
    text = ORIGINAL + '[emberstore]\npath = "run"\nthreads = 3\n'
    (tmp_path / "a.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert start(tmp_path / "a.toml").path == tmp_path / "run"
    assert table_of().table.stats().threads == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "neither"),
        ("[mxrec", "line 1|end of document"),
        ("mxrec = 1", "must be sections"),
        ("[mxrec]\nlog_level = 'LOUD'", "log_level must be one of"),
        ("[mxrec]\nuse_ranktable = 'yes'", "use_ranktable"),
        (ORIGINAL + "path = 'run'", r"put it under \[emberstore\]"),
        (ORIGINAL + "[EmberStore]\npath = 'run'", "must be headed"),
        (ORIGINAL + "[mxrec.emberstore]\npath = 'run'", "must be headed"),
        ("[emberstore]\npaht = 'run'", "did you mean path"),
        ("[emberstore]\npath = 'run'\nthreads = 0", "threads"),
    ],
)
def test_a_wrong_file_opens_nothing(start, tmp_path, text, cause):
    (file := tmp_path / "a.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"a\.toml.*({cause})"):
        start(file)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.filterwarnings("ignore:capacity")
@pytest.mark.parametrize(
    ("argument", "allowed", "refused"),
    [
        ("name", ["a", "Az09_." + "x" * 122], ["", "x" * 129, "a-b", "a/b", "é", 1]),
        ("dimension", [1, 512], [0, 513, 4.0, True]),
        ("device_vocabulary_size", [1, 10**9], [0, 10**9 + 1, "1GiB", None]),
        ("key_dtype", [tf.int64], [tf.int32, tf.string, None, "key"]),
        ("value_dtype", [tf.float32], [tf.float64, tf.float16]),
        ("distribution_strategy", ["MP", mxrec.EmbDistributionStrategy.MP], ["DP", "mp", None]),
        ("min_used_times", [0, 2**31 - 1], [-1, 2**31, 1.5]),
        ("max_cold_secs", [0, 2**64 - 1], [-1, 2**64, 1.5]),
        ("initializer", [es.init.Constant(1)], [None, 0.5, v1.orthogonal_initializer()]),
    ],
)
def test_limits(sess, tmp_path, argument, allowed, refused):
    for value in refused:
        with pytest.raises((TypeError, ValueError), match=argument):
            table_of(**{argument: value})
    assert mxrec.get_existing_tables() == []
    for number, value in enumerate(allowed):
        table = table_of(**{"name": f"t{number}", argument: value})
        assert read(sess, table, [1]).shape == (1, table.dim)
        mxrec.EmbeddingTableSaver([table]).save(sess, tmp_path, number)
        assert len(table.table) + table.table.stats().waiting == 1


def test_the_same_name_gives_the_same_table(sess):
    first, other = table_of("b"), table_of("a")
    assert table_of("b", device_vocabulary_size=99) is first
    assert mxrec.get_existing_tables() == mxrec.get_existing_table() == [first, other]
    assert isinstance(first, mxrec.StaticEmbTable)
    assert isinstance(first, mxrec.BaseEmbeddingTable)
    assert mxrec.EmbDistributionStrategy.MP.value == first.dist_strategy == "MP"
    with pytest.raises(ValueError, match="dimension 4, not 5"):
        table_of("b", 5)


def test_the_vocabulary_size_bounds_only_the_cache(sess):
    table = table_of(device_vocabulary_size=8)
    vectors = read(sess, table, range(100))
    operations = mxrec.get_init_hashtable_op()
    assert [type(operation) for operation in operations] == [tf.Operation]
    sess.run(operations)
    assert (len(table.table), table.table.stats().capacity_rows) == (100, 8)
    assert_array_equal(read(sess, table, range(100)), vectors)


@pytest.mark.parametrize(
    "make",
    [
        lambda: v1.random_normal_initializer(2, 3, seed=1),
        lambda: v1.truncated_normal_initializer(2, 3, seed=1),
        lambda: v1.random_uniform_initializer(-3, 5, seed=1),
        lambda: v1.random_uniform_initializer(seed=1),
        lambda: v1.constant_initializer(7),
        lambda: v1.ones_initializer(),
        lambda: v1.glorot_uniform_initializer(seed=1),
        lambda: v1.variance_scaling_initializer(3, "fan_out", seed=1),
        lambda: tf.random_normal_initializer(2, 3, seed=1),
        lambda: init_ops_v2.TruncatedNormal(2, 3, seed=1),
        lambda: tf.random_uniform_initializer(-3, 5, seed=1),
        lambda: tf.constant_initializer(7),
        lambda: tf.zeros_initializer(),
        lambda: keras.initializers.RandomNormal(2, 3, seed=1),
        lambda: keras.initializers.TruncatedNormal(2, 3, seed=1),
        lambda: keras.initializers.RandomUniform(-3, 5, seed=1),
        lambda: keras.initializers.Constant(7),
        lambda: keras.initializers.HeNormal(seed=1),
    ],
)
def test_an_initializer_draws_as_in_tensorflow(start, make):
    start()
    theirs = np.asarray(make()([2000, 16], dtype=tf.float32))
    ours = table_of("t", 16, 2000, initializer=make()).table.lookup(range(2000))
    at = [0.01, 0.2, 0.5, 0.8, 0.99]
    assert_allclose(np.quantile(ours, at), np.quantile(theirs, at), atol=0.1 * theirs.std())


def test_the_default_initializer_and_seeds(start):
    def first_rows(**options):
        start()
        return table_of(**options).table.lookup(range(2000))

    assert first_rows().std() == pytest.approx(1, abs=0.05)
    one, again, other = (
        first_rows(initializer=tf.random_normal_initializer(seed=seed)) for seed in (1, 1, 2)
    )
    assert_array_equal(one, again)
    assert not np.array_equal(one, other)
    with pytest.raises(ValueError, match="one number"):
        table_of("u", initializer=tf.constant_initializer([1, 2, 3, 4]))


@pytest.mark.parametrize(("threshold", "sightings"), [(None, 1), (0, 1), (1, 2), (3, 4)])
def test_an_id_takes_effect_once_its_count_exceeds_the_threshold(sess, threshold, sightings):
    table = table_of(min_used_times=threshold)
    seen = [read(sess, table, [7]).any() for _ in range(5)]
    assert seen == [number >= sightings for number in range(1, 6)]


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3), (2, 0, 3), (2, 1, 3)])
def test_ids_of_any_shape(sess, shape):
    table, ids = table_of(), np.resize(np.array(EDGE_IDS), shape)
    unknown, partly = v1.placeholder(tf.int64), v1.placeholder(tf.int32, [None, *shape])
    assert mxrec.embedding_lookup(table, partly).shape == [None, *shape, 4]
    vectors = sess.run(mxrec.embedding_lookup(table, unknown), {unknown: ids})
    assert vectors.shape == (*shape, 4)
    assert vectors.all()
    assert_array_equal(vectors, table.table.lookup(ids, train=False))


def test_wrong_lookups(sess, start):
    table = table_of()
    with pytest.raises(TypeError, match="integers"):
        mxrec.embedding_lookup(table, tf.constant([1.0]))
    with pytest.raises(TypeError, match="dense"):
        mxrec.embedding_lookup(table, tf.SparseTensor([[0]], [1], [2]))
    with pytest.raises(TypeError, match="get_embedding_table"):
        mxrec.embedding_lookup("t", [1])
    start()
    with pytest.raises(ValueError, match="closed"):
        mxrec.embedding_lookup(table, [1])


def test_eager_code_is_told_what_to_do(start):
    start()
    with pytest.raises(RuntimeError, match="disable_eager_execution"):
        mxrec.embedding_lookup(table_of(), [1])
