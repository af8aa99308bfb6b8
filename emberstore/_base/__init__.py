"""What every layer builds on: checks, records, compiling, threads and files.

This is imported first, so that Windows gets an answer and not a missing module from deep inside.
"""

import sys

if sys.platform == "win32":
    raise ImportError(
        "emberstore does not support Windows, because its commits need POSIX locks, links and "
        "renames. Run it on Linux, for example under WSL 2 with the store on a Linux filesystem."
    )
