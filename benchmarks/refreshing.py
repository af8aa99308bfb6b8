"""A reader that times a refresh for each line of its input, for benchmarks/serving.py.

It is run by its path and makes only calls of release 0.1.0, so that it can run on either source.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

import emberstore as es


def memory_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main() -> None:
    path, cached = sys.argv[1], np.load(sys.argv[2])
    with es.Store(path, read_only=True) as store:
        table = store.table("t", capacity=len(cached))
        for start in range(0, len(cached), 4096):
            table.lookup(cached[start : start + 4096])
        print(json.dumps({"source": es.__file__}), flush=True)
        for line in sys.stdin:
            Path("/proc/self/clear_refs").write_text("5")  # this resets the peak
            before, began = memory_bytes("VmRSS"), time.perf_counter()
            assert store.refresh()
            secs, peak = time.perf_counter() - began, memory_bytes("VmHWM")
            ids, value = json.loads(line)
            misses = table.stats().misses
            assert (table.lookup(ids) == np.float32(value)).all()
            assert (table.stats().misses, table.stats().cached_rows) == (misses, len(cached))
            print(json.dumps({"secs": secs, "before": before, "peak": peak}), flush=True)


if __name__ == "__main__":
    main()
