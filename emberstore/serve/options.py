"""What a server is started with, and the rule on who may reach it."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from emberstore._base import checks

TOKEN_VARIABLE = "EMBERSTORE_TOKEN"
_TOKEN = re.compile(rb"[!-~]{1,4096}")


@dataclass(frozen=True)
class Limits:
    """Of one request."""

    body_bytes: int
    ids: int
    result_bytes: int

    @classmethod
    def checked(cls, max_body: str, max_ids: int, max_result: str) -> "Limits":
        return cls(
            _size("--max-body", max_body),
            checks.integer("--max-ids", max_ids, 1, 2**30),
            _size("--max-result", max_result),
        )


@dataclass(frozen=True)
class Options:
    store: Path
    host: str
    port: int
    workers: int
    follow: str | None
    every: float  # seconds between two pulls, and between two refreshes
    memory: int | str | None
    fill: bool
    limits: Limits
    token: bytes | None = field(repr=False)
    allow_anyone: bool

    def __post_init__(self) -> None:
        checks.integer("--port", self.port, 0, 65535)
        checks.integer("--workers", self.workers, 1, 1024)
        checks.real("--every", self.every, at_least=0.01, at_most=86_400)


def read_token(file: Path | None) -> bytes | None:
    """The token in a file, or else in the environment. An empty one is an error, and not none."""
    if file is not None:
        with file.open("rb") as stream:
            token, source = stream.read(1 << 16).strip(), str(file)
    elif TOKEN_VARIABLE in os.environ:
        token, source = os.fsencode(os.environ[TOKEN_VARIABLE]).strip(), TOKEN_VARIABLE
    else:
        return None
    if not _TOKEN.fullmatch(token):
        raise ValueError(
            f"the token in {source} must be 1 to 4,096 visible ASCII characters, with no spaces"
        )
    return token


def require_protection(address: str, *, has_token: bool, allow_anyone: bool) -> None:
    """Refuse to let other machines read the tables by accident. `address` is a numeric one."""
    if not (ipaddress.ip_address(address).is_loopback or has_token or allow_anyone):
        raise ValueError(
            f"other machines can reach {address}, so it needs a bearer token: set "
            f"{TOKEN_VARIABLE} or pass --token-file. If anyone who reaches it may read every "
            "table, pass --allow-anyone"
        )


def _size(flag: str, text: str) -> int:
    return checks.integer(flag, int(text) if text.isdecimal() else checks.size_bytes(flag, text), 1)
