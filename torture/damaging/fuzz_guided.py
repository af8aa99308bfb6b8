"""One target under atheris: `python -m torture.damaging.fuzz_guided TARGET FOLDER SECONDS SEED`."""

import gc
import logging
import random
import sys
import tempfile
import warnings
from pathlib import Path
from types import FunctionType

import atheris
from numba.core.registry import CPUDispatcher

from torture import fuzz
from torture.damaging import watched

_PARSERS = ("emberstore.format.", "emberstore._base.checks", "emberstore._rules.")
_COMPILED_LATER = "emberstore._rules.abi"  # Its plain functions become kernels at a rule's use.


def _instrument_parsers() -> None:
    """Function by function, since numba must find the bytecode of kernels unchanged."""
    objects = gc.get_objects()
    kernels = {found.py_func for found in objects if type(found) is CPUDispatcher}
    for found in objects:
        is_parser = type(found) is FunctionType and (found.__module__ or "").startswith(_PARSERS)
        is_python = is_parser and found not in kernels and found.__module__ != _COMPILED_LATER
        if is_python and found.__code__.co_filename.endswith(".py"):
            atheris.instrument_func(found)


def main(name: str, folder: Path, seconds: str, seed: int) -> None:
    _instrument_parsers()
    logging.getLogger("emberstore").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    target, corpus = fuzz.TARGETS[name](folder), folder / "corpus"
    corpus.mkdir()
    for number, data in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(data)
        target.outcome(data)  # kernels are compiled before the clock starts
    watched.cap_memory(fuzz.MEMORY_CAP)

    def mutate(data: bytes, max_size: int, draw: int) -> bytes:
        rng = random.Random(draw)
        mutated = target.mutate(data, rng) if draw % 2 else atheris.Mutate(data, max_size)
        return mutated[:max_size]

    flags = [
        *(f"-max_total_time={seconds}", f"-seed={seed + 1}", "-max_len=16384", "-verbosity=0"),
        f"-timeout={watched.PATIENCE_SECS}",
        f"-artifact_prefix={tempfile.gettempdir()}/emberstore-fuzz-",  # the input that failed
    ]
    with (folder / fuzz.OUTCOMES).open("w", buffering=1) as outcomes:
        atheris.Setup(
            [sys.argv[0], *flags, str(corpus)],
            lambda data: print(target.outcome(data), file=outcomes),
            custom_mutator=mutate,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
