"""The variable through which a Keras optimizer, and so `model.fit`, steps a table.

Each layer has one weight, its anchor: a number that stays zero. Because of it, a tape calls the
layer back. Because it has `overwrite_with_gradient`, an optimizer keeps no state for it and applies
its gradient with a plain `assign`, which is where the tables step.
"""

import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from emberstore.nn import _callers, _scaling
from emberstore.nn._link import MAX_MICRO_BATCHES
from emberstore.nn._stepper import Stepper
from emberstore.nn.tensorflow import _ops, _weights
from emberstore.nn.tensorflow._mailbox import Mailbox

# For each optimizer under a scaler, the scale that its last step doubled to, if it did.
_DOUBLED: "weakref.WeakKeyDictionary[Any, float | None]" = weakref.WeakKeyDictionary()


class Anchor(keras.Variable):
    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__("zeros", shape=(), dtype="float32", autocast=False, name="anchor")
        self.overwrite_with_gradient = True
        self.mailbox = mailbox

    @tf.autograph.experimental.do_not_convert
    def assign(self, value: Any) -> Any:
        if optimizers := _calling_optimizers():
            _step(optimizers[0], optimizers[-1])
        else:
            _weights.put_back(value, self.mailbox.link.table)
        return self.value

    def numpy(self) -> Any:
        value = super().numpy()
        if any(frame.f_code.co_name == "get_weights" for frame in _callers.frames()):
            return _weights.taken(value, self.mailbox.link.table)
        return value

    def _export_to_saved_model_graph(self, *_args: Any, **_options: Any) -> Any:
        raise unexportable(self.mailbox)


def unexportable(mailbox: Mailbox) -> TypeError:
    return TypeError(
        f"a layer over table {mailbox.link.table.name!r} calls Python, so it cannot go into a "
        "SavedModel. Save a .keras file and commit the store"
    )


def _calling_optimizers() -> list[Any]:
    """The optimizers on the stack, innermost first. Keras does not pass them to `assign`."""
    found = []
    for frame in _callers.frames():
        if frame.f_code.co_name == "apply" and isinstance(
            owner := frame.f_locals.get("self"), keras.optimizers.Optimizer
        ):
            found.append(owner)
    return found


def _step(optimizer: Any, outermost: Any) -> None:
    """Step all of an optimizer's tables at once. Its other anchors then find nothing to do."""
    scaler = outermost if isinstance(outermost, keras.optimizers.LossScaleOptimizer) else None
    batches = optimizer.gradient_accumulation_steps or 1
    anchors = [each for each in optimizer._trainable_variables if isinstance(each, Anchor)]
    mailboxes = list(dict.fromkeys(anchor.mailbox for anchor in anchors))
    if scaler and batches > 1:
        raise ValueError(
            f"table {mailboxes[0].link.table.name!r} cannot train with both a LossScaleOptimizer "
            "and gradient_accumulation_steps; use a fixed loss_scale_factor instead"
        )
    if optimizer.use_ema:  # Keras keeps no average of an anchor, so `fit` would fail at its end.
        raise ValueError(
            f"table {mailboxes[0].link.table.name!r} cannot train under an optimizer with use_ema, "
            "since no average is kept of its rows"
        )
    stepper = Stepper(
        [(anchor.mailbox.link, anchor.trainable) for anchor in anchors], batches + MAX_MICRO_BATCHES
    )
    for mailbox in mailboxes:
        mailbox.link.limits = mailbox.chosen_limits or mailbox.link.limits

    def step(done: Any, scale: Any, good_steps: Any) -> list[Any]:
        if (done + 1) % batches == 0:  # While it accumulates, an optimizer assigns the anchor too.
            if scaler and _has_skipped(scaler, optimizer, done, float(scale), good_steps):
                stepper.skip()
            for mailbox in mailboxes:
                mailbox.flush()
            try:
                _scaling.divide(stepper, float(scale) * batches)
                stepper.step()
            finally:  # Keras has no zero_grad, so a bad gradient would fail every later step.
                stepper.zero_grad()
        return [np.True_]

    state = optimizer._iterations, outermost.scale_loss(1.0), scaler.step_counter if scaler else 0
    _ops.call(step, [tf.convert_to_tensor(each) for each in state], [tf.bool])


def _has_skipped(scaler: Any, optimizer: Any, done: int, scale: float, good_steps: int) -> bool:
    """Whether a scaler has skipped a step since this optimizer's last, which it tells no variable.

    Its count of good steps starts again after a skip, and otherwise only when it doubles its scale.
    """
    unskipped = scaler.initial_scale if done == 0 else _DOUBLED.get(optimizer)
    _DOUBLED[optimizer] = 2 * scale if good_steps == scaler.dynamic_growth_steps - 1 else None
    return bool(good_steps == 0 and (unskipped is None or scale != np.float32(unskipped)))
