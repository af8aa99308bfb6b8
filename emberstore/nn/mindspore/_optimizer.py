"""The optimizer that steps a model's tables."""

import mindspore as ms

from emberstore._base import checks
from emberstore.nn import _scaling
from emberstore.nn._link import MAX_GRADIENT_MEMORY, MAX_MICRO_BATCHES
from emberstore.nn._stepper import Stepper
from emberstore.nn.mindspore._layers import TableLayer


class TableOptimizer:
    """Steps every table in a model, each by its own rule.

    A loop is warned when it goes beyond `max_micro_batches` without a step, and stopped once a
    table's gradients outgrow `max_gradient_memory`.
    """

    def __init__(
        self,
        model: ms.nn.Cell,
        *,
        max_micro_batches: int = MAX_MICRO_BATCHES,
        max_gradient_memory: str = MAX_GRADIENT_MEMORY,
    ) -> None:
        if not isinstance(model, ms.nn.Cell):
            raise TypeError(
                f"model must be a mindspore.nn.Cell, not {checks.show(model)}; pass the model "
                "itself, not its parameters"
            )
        layers = [cell for _, cell in model.cells_and_names() if isinstance(cell, TableLayer)]
        self._stepper = Stepper(
            [(layer._link, layer.anchor.requires_grad) for layer in layers],
            max_micro_batches,
            max_gradient_memory,
        )

    def step(self, *, loss_scale: float | ms.Tensor | None = None) -> bool:
        """Give each table one update with the sum of its gradients, which uses them up.

        If a gradient is not finite it raises, and no table changes. With the `loss_scale` that the
        loss was multiplied by, it discards the gradients instead, and gives False.
        """
        scale = loss_scale.item() if isinstance(loss_scale, ms.Tensor) else loss_scale
        return _scaling.step(self._stepper, scale)

    def zero_grad(self) -> None:
        """Discard the gradients that the tables have gathered."""
        self._stepper.zero_grad()
