"""A sparse_embedding program with a tenth of its rows in memory: train and save, or predict."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
import reporting
import taste
from paddle import static
from paddle.nn.functional import binary_cross_entropy_with_logits

import emberstore as es
from emberstore.compat.paddle import configure, sparse_embedding


class Model(NamedTuple):
    learn: Callable[[np.ndarray, np.ndarray], float]
    predict: Callable[[np.ndarray], np.ndarray]
    save: Callable[[], None]
    load: Callable[[], None]


def features(ids: Any) -> Any:
    attr = paddle.ParamAttr(name="features")
    size = [taste.IDS, taste.DIM]
    vectors = sparse_embedding(ids, size, table_class="SSDSparseTable", param_attr=attr)
    return paddle.mean(vectors, axis=1)


def dynamic_model(folder: Path) -> Model:
    head, file = paddle.nn.Linear(taste.DIM, 1), str(folder / "dense.pdparams")
    optimizer = paddle.optimizer.Adam(0.05, parameters=head.parameters())

    def learn(ids: np.ndarray, clicked: np.ndarray) -> float:
        logits = head(features(paddle.to_tensor(ids)))
        loss = binary_cross_entropy_with_logits(logits, paddle.to_tensor(clicked))
        loss.backward()  # the table steps here
        optimizer.step()
        optimizer.clear_grad()
        return loss.item()

    return Model(
        learn,
        predict=paddle.no_grad()(lambda ids: head(features(paddle.to_tensor(ids))).numpy()),
        save=lambda: paddle.save(head.state_dict(), file),
        load=lambda: head.set_state_dict(paddle.load(file)),
    )


def static_model(folder: Path) -> Model:
    paddle.enable_static()
    logits = static.nn.fc(features(static.data("ids", [None, taste.FIELDS], "int64")), 1)
    main = static.default_main_program()
    test = main.clone(for_test=True)
    loss = binary_cross_entropy_with_logits(logits, static.data("clicked", [None, 1]))
    paddle.optimizer.Adam(0.05).minimize(loss)
    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    return Model(
        learn=lambda ids, clicked: executor.run(main, {"ids": ids, "clicked": clicked}, [loss])[0],
        predict=lambda ids: executor.run(test, {"ids": ids}, [logits])[0],
        save=lambda: static.save(main, str(folder / "dense")),
        load=lambda: static.load(main, str(folder / "dense"), executor),
    )


def main() -> None:
    parser = taste.parser(__doc__)
    parser.add_argument("--static", action="store_true", help="needs FLAGS_enable_pir_api=0")
    options = parser.parse_args()
    paddle.seed(0)
    with es.Store(options.folder / "tables", read_only=options.action == "predict") as store:
        configure(store, capacity=taste.CACHED_ROWS, optimizer=es.optim.Adam(lr=0.02))
        model = (static_model if options.static else dynamic_model)(options.folder)
        if options.action == "train":
            taste.show_losses([model.learn(*taste.batch(step)) for step in range(taste.STEPS)])
            model.save()
            store.commit(step=taste.STEPS)
        else:
            model.load()
        held_out, outcomes = taste.batch(taste.STEPS)
        taste.show_predictions(model.predict(held_out), outcomes)
        reporting.show_cache(store["features"])


if __name__ == "__main__":
    main()
