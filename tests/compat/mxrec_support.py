import logging

import numpy as np
import pytest
import tensorflow as tf

from emberstore.compat import mxrec
from tests.support import ROOT

v1 = tf.compat.v1
TOML = ROOT / "examples/mxrec_clicks.toml"


@pytest.fixture
def start(clock):
    """Calls `init`, after closing the store of the call before."""
    stores = []

    def start(file=TOML, **overrides):
        if stores:
            stores.pop().close(commit=False)
        stores.append(mxrec.init(file, clock=clock, **overrides))
        return stores[0]

    yield start
    for store in stores:
        store.close(commit=False)
    logging.getLogger("emberstore").setLevel(logging.NOTSET)


@pytest.fixture
def sess(start):
    start()
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def table_of(name="t", dimension=4, device_vocabulary_size=4, **options):
    return mxrec.get_embedding_table(name, dimension, device_vocabulary_size, **options)


def read(sess, table, ids):
    return sess.run(mxrec.embedding_lookup(table, np.asarray(ids, np.int64)))
