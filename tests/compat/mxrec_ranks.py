"""A program for any number of ranks, which share out the same batches. It saves to argv[1]."""

import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf

from emberstore.compat import mxrec

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
folder = sys.argv[1]
tf.disable_eager_execution()
mxrec.init("examples/mxrec_clicks.toml", path=f"{folder}/store")

tables = [mxrec.get_embedding_table(name, 4, 16) for name in "abc"]
ids = tf.placeholder(tf.int64, [None])
losses, train_ops = {}, {}
for table in tables:
    losses[table] = tf.reduce_sum(tf.sin(mxrec.embedding_lookup(table, ids)))
    train_ops[table] = mxrec.AdamWOptimizer(0.1, epsilon=1.0).minimize(losses[table])
together = mxrec.AdamWOptimizer(0.1, epsilon=1.0).minimize(sum(losses.values()))

saver = mxrec.EmbeddingTableSaver(tables)
with tf.Session() as sess:
    for step, batch in enumerate(np.random.default_rng(0).integers(200, size=(12, 64))):
        feed = {ids: np.array_split(batch, ranks)[rank]}
        if step == 6:
            saver.save(sess, folder, step)
            sess.run(together, feed)
            saver.load(sess, folder, step)
        if step % 2:
            sess.run(together, feed)
        else:  # the worst that TensorFlow may do: the ranks take opposite orders
            for table in tables[::-1] if rank else tables:
                sess.run(train_ops[table], feed)
    saver.save(sess, folder, 12)
stats = tables[0].table.stats()
sys.stdout.write(f"Rank {rank}  {stats.rows} rows, capacity {stats.capacity_rows}\n")
