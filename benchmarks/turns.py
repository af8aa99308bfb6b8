"""Contenders in processes of their own, which are frozen while it is another's turn.

So each is timed in its steady state: its compaction neither runs in a rival's time nor gets to
catch up for free. A contender's process reads one JSON request a line, and answers likewise.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Self


class Contender:
    def __init__(self, module: str, **settings) -> None:
        command = [sys.executable, "-m", module, "--serve", json.dumps(settings)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def turn(self, **request) -> dict:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise SystemExit(f"a contender failed: {self._process.args[-1]}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error) -> None:
        self._process.kill()
        self._process.communicate()


def serve(answer: Callable[..., dict]) -> None:
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)
