"""The optimizer that steps a model's tables in a loop of the user's own."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from emberstore._base import checks
from emberstore.nn import _scaling
from emberstore.nn._link import MAX_GRADIENT_MEMORY, MAX_MICRO_BATCHES
from emberstore.nn._stepper import Stepper
from emberstore.nn.tensorflow import _ops
from emberstore.nn.tensorflow._anchor import Anchor


class TableOptimizer:
    """Steps every table in a model, each by its own rule. Its methods work in `tf.function`.

    A loop is warned when it goes beyond `max_micro_batches` without a step, and stopped once a
    table's gradients outgrow `max_gradient_memory`.
    """

    def __init__(
        self,
        model: keras.layers.Layer,
        *,
        max_micro_batches: int = MAX_MICRO_BATCHES,
        max_gradient_memory: str = MAX_GRADIENT_MEMORY,
    ) -> None:
        if not isinstance(model, keras.layers.Layer):
            raise TypeError(
                f"model must be a Keras model or layer, not {checks.show(model)}; pass the model "
                "itself, not its weights"
            )
        anchors = [weight for weight in model.weights if isinstance(weight, Anchor)]
        self._stepper = Stepper(
            [(anchor.mailbox.link, anchor.trainable) for anchor in anchors],
            max_micro_batches,
            max_gradient_memory,
        )
        self._mailboxes = {anchor.mailbox for anchor in anchors}
        for mailbox in self._mailboxes:
            mailbox.chosen_limits = mailbox.link.limits

    def step(self, *, loss_scale: Any = None) -> tf.Tensor:
        """Give each table one update with the sum of its gradients, which uses them up.

        If a gradient is not finite it raises, and no table changes. With the `loss_scale` that the
        loss was multiplied by, it discards the gradients instead, and gives False.
        """

        def step(*scale: Any) -> list[Any]:
            self._flush()
            return [np.bool_(_scaling.step(self._stepper, scale[0].item() if scale else None))]

        scale = [] if loss_scale is None else [tf.convert_to_tensor(loss_scale)]
        return tf.reshape(_ops.call(step, scale, [tf.bool])[0], ())

    def zero_grad(self) -> None:
        """Discard the gradients that the tables have gathered."""

        def discard() -> list[Any]:
            self._flush()
            self._stepper.zero_grad()
            return [np.True_]

        _ops.call(discard, [], [tf.bool])

    def _flush(self) -> None:
        for mailbox in self._mailboxes:
            mailbox.flush()
