"""mxrec's TOML file. Programs keep sections of their own in it, so unknown ones are ignored."""

import difflib
from pathlib import Path
from typing import Any, NamedTuple

from emberstore._base import checks
from emberstore.store.config import STORE_KEYS, parse_toml, store_arguments

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


class MxrecConfig(NamedTuple):
    log_level: str | None
    store: dict[str, Any]


def read_config(file: Path) -> MxrecConfig:
    data, section = file.read_bytes(), "the file"
    try:
        document = parse_toml(data)
        for key in document.keys() - {"emberstore"}:
            _refuse_stray_section(key)
        if not document.keys() & {"mxrec", "emberstore"}:
            raise ValueError("there is neither an [mxrec] nor an [emberstore] section")
        section = "[mxrec]"
        log_level = _log_level(document.get("mxrec", {}))
        section = "[emberstore]"
        return MxrecConfig(log_level, store_arguments(document.get("emberstore", {}), file.parent))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}, in {section}: {error}") from None


def _log_level(section: Any) -> str | None:
    """The log level. The rest of the section, about a cluster, is checked but not used."""
    if not isinstance(section, dict) or not isinstance(section.get("cm-node-info", {}), dict):
        raise ValueError("mxrec and mxrec.cm-node-info must be sections of keys")
    for key in [*section, *section.get("cm-node-info", {})]:
        _refuse_stray_section(key)
        if key in STORE_KEYS:
            raise ValueError(f"{key} is a setting of the store; put it under [emberstore]")
    checks.flag("use_ranktable", section.get("use_ranktable", False))
    level = section.get("log_level")
    if level is not None and str(level).upper() not in _LEVELS:
        raise ValueError(f"log_level must be one of {', '.join(_LEVELS)}, not {checks.show(level)}")
    return None if level is None else str(level).upper()


def _refuse_stray_section(key: str) -> None:
    """Refuse a misspelt [emberstore], since ignoring it would train into a scratch store."""
    if difflib.get_close_matches(key.lower(), ["emberstore"], cutoff=0.85):
        raise ValueError(
            f"found {checks.show(key)}, but the store's section must be headed [emberstore]"
        )
