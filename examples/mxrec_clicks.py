"""An mxrec program with a tenth of its rows in memory: train and save, or load and predict."""

from pathlib import Path

import reporting
import taste
import tensorflow.compat.v1 as tf

from emberstore.compat import mxrec  # in place of: import mxrec


def main() -> None:
    options = taste.parser(__doc__).parse_args()
    tf.disable_eager_execution()
    tf.set_random_seed(0)
    mxrec.init(Path(__file__).with_suffix(".toml"))

    ids = tf.placeholder(tf.int64, [None, taste.FIELDS])
    clicked = tf.placeholder(tf.float32, [None, 1])
    table = mxrec.get_embedding_table(
        "features", taste.DIM, taste.CACHED_ROWS, tf.truncated_normal_initializer(stddev=0.01)
    )
    head = tf.get_variable("head", [taste.DIM, 1])
    logits = tf.reduce_sum(mxrec.embedding_lookup(table, ids), axis=1) @ head
    loss = tf.losses.sigmoid_cross_entropy(clicked, logits)

    embeddings = mxrec.get_sparse_embedding()
    pairs = zip(tf.gradients(loss, embeddings), embeddings, strict=True)
    sparse_op = mxrec.AdamWOptimizer(learning_rate=0.02).apply_gradients(pairs)
    with tf.control_dependencies([sparse_op]):  # the tables' gradients are of the old head
        train_op = tf.train.AdamOptimizer(0.01).minimize(loss)

    dense_saver, dense_path = tf.train.Saver(), str(options.folder / "dense")
    sparse_saver = mxrec.EmbeddingTableSaver(mxrec.get_existing_tables())
    with tf.Session() as sess:
        sess.run(mxrec.get_init_hashtable_op())
        if options.action == "train":
            sess.run(tf.global_variables_initializer())
            losses = []
            for step in range(taste.STEPS):
                feed = dict(zip([ids, clicked], taste.batch(step), strict=True))
                losses.append(sess.run([loss, train_op], feed)[0])
            taste.show_losses(losses)
            sparse_saver.save(sess, options.folder, taste.STEPS)
            dense_saver.save(sess, dense_path, taste.STEPS)
        else:
            sparse_saver.load(sess, options.folder, taste.STEPS)
            dense_saver.restore(sess, f"{dense_path}-{taste.STEPS}")
        held_out, outcomes = taste.batch(taste.STEPS)
        taste.show_predictions(sess.run(logits, {ids: held_out}), outcomes)
    reporting.show_cache(table.table)


if __name__ == "__main__":
    main()
