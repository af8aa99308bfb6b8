"""A step whose gradients come from a scaled loss."""

import math

import numpy as np

from emberstore._base import checks
from emberstore.nn._stepper import Stepper


def step(stepper: Stepper, loss_scale: float | None) -> bool:
    """Unscale and step, or return False if the scaled gradients overflowed, which is no error."""
    if loss_scale is not None:
        if not 0 < (scale := checks.real("loss_scale", loss_scale)) < math.inf:
            raise ValueError(f"loss_scale must be above 0 and finite, not {loss_scale}")
        if overflowed(stepper):
            stepper.skip()
            return False
        divide(stepper, scale)
    stepper.step()
    return True


def overflowed(stepper: Stepper) -> bool:
    totals = [link.averaged() for link in stepper.links]  # All ranks must skip alike.
    return not all(np.isfinite(total.values).all() for total in totals if total)


def divide(stepper: Stepper, divisor: float) -> None:
    for link in stepper.links if divisor != 1 else ():
        if total := link.summed():
            total.values[...] /= divisor
