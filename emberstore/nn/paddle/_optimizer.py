"""The optimizer that steps a model's tables."""

import math
from typing import Any

import paddle
from paddle import Tensor

from emberstore._base import checks
from emberstore.nn import _scaling
from emberstore.nn._link import MAX_GRADIENT_MEMORY, MAX_MICRO_BATCHES
from emberstore.nn._stepper import Stepper
from emberstore.nn.paddle._layers import TableLayer


class TableOptimizer:
    """Steps every table in a model, each by its own rule. `GradScaler.step` takes it.

    A loop is warned when it goes beyond `max_micro_batches` without a step, and stopped once a
    table's gradients outgrow `max_gradient_memory`.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        *,
        max_micro_batches: int = MAX_MICRO_BATCHES,
        max_gradient_memory: str = MAX_GRADIENT_MEMORY,
    ) -> None:
        if not isinstance(model, paddle.nn.Layer):
            raise TypeError(
                f"model must be a paddle.nn.Layer, not {checks.show(model)}; pass the model "
                "itself, not its parameters"
            )
        layers = [x for x in model.sublayers(include_self=True) if isinstance(x, TableLayer)]
        self._stepper = Stepper(
            [(layer._mailbox.link, not layer.anchor.stop_gradient) for layer in layers],
            max_micro_batches,
            max_gradient_memory,
        )
        self._model, self._mailboxes = model, {layer._mailbox for layer in layers}
        for mailbox in self._mailboxes:
            mailbox.adopt(layer.anchor for layer in layers)
        self._probe: Tensor | None = None
        self._auxiliary: dict[str, Any] = {}

    def step(self, *, loss_scale: float | Tensor | None = None) -> bool:
        """Give each table one update with the sum of its gradients, which uses them up.

        If a gradient is not finite it raises, and no table changes. With the `loss_scale` that the
        loss was multiplied by, it discards the gradients instead, and gives False.
        """
        probe, self._probe = self._probe, None
        scale = loss_scale.item() if isinstance(loss_scale, Tensor) else loss_scale
        if probe is not None and self._auxiliary.get("found_inf"):
            self._stepper.skip()
            stepped = False
        else:
            stepped = _scaling.step(
                self._stepper, 1 / probe.grad.item() if probe is not None else scale
            )
        self._forget()
        return stepped

    def zero_grad(self, set_to_zero: bool = True) -> None:
        """Discard the gradients that the tables have gathered. `set_to_zero` is ignored."""
        self._stepper.zero_grad()
        self._forget()

    clear_grad = zero_grad

    def _forget(self) -> None:
        self._probe = None
        for mailbox in self._mailboxes:
            mailbox.forget()

    # The rest is what GradScaler asks of an optimizer.

    @property
    def _parameter_list(self) -> list[Tensor]:
        """A probe whose gradient is 1, which the scaler divides by its scale, or else infinite.

        The scaler heeds only the last optimizer that it steps, so the probe covers the whole model.
        """
        grads = [p.grad for p in self._model.parameters() if p.grad is not None]
        finite = all(paddle.isfinite(grad).all() for grad in grads if grad.is_dense())
        finite = not _scaling.overflowed(self._stepper) and finite  # A collective must always run.
        self._probe = paddle.to_tensor([0.0], "float32", stop_gradient=False)
        self._probe.grad = paddle.full([1], 1.0 if finite else math.inf, "float32")
        return [self._probe]

    def _set_auxiliary_var(self, key: str, value: Any) -> None:
        self._auxiliary[key] = value

    def _get_auxiliary_var(self, key: str) -> Any:
        return self._auxiliary.get(key)
