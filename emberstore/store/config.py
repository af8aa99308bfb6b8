"""A store's resources and tables, declared in a TOML file."""

import dataclasses
import difflib
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from emberstore._base import checks
from emberstore._rules.base import Rule, built_in_rules
from emberstore.format.settings import RULE_TYPES, TableSettings
from emberstore.tiers.residency import capacity_rows
from emberstore.tiers.runtime import Resources

_RESOURCES = ("threads", "direct_io", "disk_buffer", "huge_pages", "memory")
STORE_KEYS = ("path", "create", "read_only", "at", *_RESOURCES)
_TABLE_KEYS = [field.name for field in dataclasses.fields(TableSettings) if field.name != "state"]


class Config(NamedTuple):
    store: dict[str, Any]
    tables: dict[str, dict[str, Any]]


def read_config(file: Path) -> Config:
    """Everything is checked here, so that a wrong file opens nothing."""
    data = file.read_bytes()
    section = "the file"
    try:
        document = parse_toml(data)
        _check_keys(document, ("store", "tables"))
        section = "[store]"
        store = store_arguments(document.get("store", {}), file.parent)
        section, tables = "[tables]", {}
        for name, table in _section(document.get("tables", {})).items():
            section = f"[tables.{checks.name('a name', name)}]"
            tables[name] = _table(_section(table))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}, in {section}: {error}") from None
    return Config(store, tables)


def parse_toml(data: bytes) -> dict[str, Any]:
    utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    return _section(tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig")))


def _section(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"this must be a section of keys, not {checks.show(value)}")
    # TOML has no null.
    return {key: None if item == "none" and key != "path" else item for key, item in value.items()}


def _check_keys(section: dict[str, Any], allowed: Collection[str]) -> None:
    for key in section:
        if key not in allowed:
            near = difflib.get_close_matches(key.lower(), allowed, 1)
            guess = f" (did you mean {near[0]}?)" if near else ""
            known = ", ".join(allowed) or "none"
            raise ValueError(f"unknown key {checks.show(key)}{guess}; the keys are {known}")


def store_arguments(value: Any, folder: Path) -> dict[str, Any]:
    """The arguments of `Store`, from a section of a file in `folder`."""
    section = _section(value)
    _check_keys(section, STORE_KEYS)
    Resources.checked(**{key: section[key] for key in _RESOURCES if key in section})
    for key in section.keys() & {"create", "read_only"}:
        checks.flag(key, section[key])
    if "path" in section:
        checks.path("path", section["path"])
        section["path"] = folder / Path(section["path"]).expanduser()
    return section


def _table(section: dict[str, Any]) -> dict[str, Any]:
    _check_keys(section, _TABLE_KEYS)
    for key, base in RULE_TYPES.items():
        if section.get(key) is not None:
            section[key] = _rule(key, base, section[key])
    if "dim" not in section:
        raise ValueError("dim is missing")
    settings = TableSettings(**section)
    capacity_rows(dataclasses.replace(settings, state=settings.optimizer_state))
    return section


def _rule(key: str, base: type[Rule], value: Any) -> Rule:
    rules = {name: rule for name, rule in built_in_rules(base._kind).items() if name != "Custom"}
    values = dict(value) if isinstance(value, dict) else {"rule": value}
    name = values.pop("rule", None)
    if not isinstance(name, str) or name not in rules:
        raise ValueError(
            f"{key} must name one of the rules {', '.join(rules)}, as in "
            f'{{ rule = "{next(iter(rules))}" }}, not {checks.show(name)}'
        )
    try:
        _check_keys(values, [field.name for field in dataclasses.fields(rules[name])])
        return rules[name](**values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key}: {error}") from None
