"""Generated clicks, and the command line, of the mxrec and sparse_embedding programs."""

import argparse
from pathlib import Path

import numpy as np
import reporting

IDS, FIELDS, DIM, CACHED_ROWS, STEPS = 4_000, 4, 8, 400, 150

_rng = np.random.default_rng(0)
_IDS, _EFFECTS = _rng.integers(2**62, size=IDS), _rng.normal(size=IDS)


def batch(number: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids of shape (256, FIELDS), and whether their hidden effects add up to a click."""
    chosen = np.random.default_rng(number + 1).integers(IDS, size=(256, FIELDS))
    return _IDS[chosen], (_EFFECTS[chosen].sum(axis=1, keepdims=True) > 0).astype(np.float32)


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("action", choices=["train", "predict"])
    result.add_argument("folder", type=Path, help="where train saves the model")
    return result


def show_losses(losses: list[float]) -> None:
    reporting.show("Loss", f"{np.mean(losses[:5]):.3f} at first, {np.mean(losses[-5:]):.3f} now")


def show_predictions(logits: np.ndarray, clicked: np.ndarray) -> None:
    reporting.show("Held-out AUC", f"{reporting.auc(clicked.ravel() > 0, logits.ravel()):.3f}")
    reporting.show("Predictions", reporting.digest(logits))
