"""What initializers, optimizers and admission rules share.

A rule is a dataclass of settings and one function, `_apply`, that is compiled and called once for
each row. The function names the arguments it wants, in any order: some of `INPUTS`, its own state
arrays and its `_parameters`. See docs/custom-rules.md.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from emberstore._base import checks
from emberstore.errors import VersionError

_ALL_KINDS = ("init", "admit", "optim", "transform")
INPUTS = {  # Each argument that a rule may name is listed with the kinds of rule that get it.
    "vector": ("init", "optim", "transform"),
    "grad": ("optim",),
    "step": ("optim",),
    "sightings": ("admit",),
    **dict.fromkeys(("id", "count", "last_seen", "now", "key", "dim"), _ALL_KINDS),
}

_BUILT_IN: dict[tuple[str, str], type["Rule"]] = {}


def built_in_rules(kind: str) -> dict[str, type["Rule"]]:
    return {name: rule for (of_kind, name), rule in _BUILT_IN.items() if of_kind == kind}


def setting(check: Callable[[str, Any], Any], default: Any = dataclasses.MISSING) -> Any:
    """A field of a rule, checked whenever it is set."""
    return dataclasses.field(default=default, metadata={"check": check})


def number(default: Any = dataclasses.MISSING, **limits: Any) -> Any:
    return setting(functools.partial(checks.real, **limits), default)


@dataclasses.dataclass
class Rule:
    _kind: ClassVar[str]
    _apply: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("emberstore.") and (
            hasattr(cls, "_apply") or cls.__name__ == "Custom"
        ):
            _BUILT_IN[cls._kind, cls.__name__] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        fields = {field.name: field for field in dataclasses.fields(self)}
        if name not in fields:
            raise AttributeError(f"{type(self).__name__} has no {name!r}; it has {list(fields)}")
        check = fields[name].metadata["check"]
        super().__setattr__(name, check(f"{type(self).__name__}'s {name}", value))

    def _function(self) -> Callable[..., Any]:
        return type(self)._apply

    def _version(self) -> int:
        """The oldest format version whose readers know this rule with these settings."""
        return 1

    def _parameters(self, step: int) -> dict[str, float]:
        """The numbers that `_apply` may name. Whatever is the same for all rows belongs here."""
        return dict(vars(self))

    @classmethod
    def _copy_of(cls, argument: str, rule: object) -> Self:
        if not isinstance(rule, cls) or type(rule) not in _BUILT_IN.values():
            names = built_in_rules(cls._kind)
            raise TypeError(
                f"{argument} must be a rule from emberstore.{cls._kind} ({', '.join(names)}), "
                f"not {checks.show(rule)}"
            )
        return dataclasses.replace(rule)

    def _to_data(self) -> dict[str, Any]:
        values = {k: dict(v) if isinstance(v, Mapping) else v for k, v in vars(self).items()}
        return {"rule": type(self).__name__, **values}

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Self:
        settings = dict(data)
        name = settings.pop("rule")
        rule_type = _BUILT_IN.get((cls._kind, name))
        if rule_type is None:
            raise VersionError(
                f"this release has no emberstore.{cls._kind} rule {checks.show(name)}; "
                "upgrade emberstore"
            )
        return cls._copy_of("rule", rule_type(**settings))
