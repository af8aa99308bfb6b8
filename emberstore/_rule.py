"""What initializers, optimizers and admission rules share.

A rule is a dataclass of settings and one function, `apply`, that is compiled and called once for
each row. The function names the arguments it wants, in any order, from these:

    vector     the row's values, to be written in place
    grad       the row's summed gradient (optimizers)
    id         the row's id
    count      its sightings so far, this batch included
    last_seen  the second it was last used
    sightings  its sightings in this batch (admission)
    step       the number of this update, from 1 (optimizers)
    key        64 random bits that depend on the seed, the table's name, the id and the kind of rule

and from the names of its own state arrays and `parameters`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

from emberstore import _checks
from emberstore.errors import VersionError

_BUILT_IN: dict[tuple[str, str], type["Rule"]] = {}


def setting(check: Callable[[str, Any], Any], default: Any = dataclasses.MISSING) -> Any:
    """A field of a rule, checked whenever it is set."""
    return dataclasses.field(default=default, metadata={"check": check})


def number(default: Any = dataclasses.MISSING, **limits: Any) -> Any:
    return setting(functools.partial(_checks.real, **limits), default)


@dataclasses.dataclass
class Rule:
    kind: ClassVar[str]
    apply: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("emberstore.") and hasattr(cls, "apply"):
            _BUILT_IN[cls.kind, cls.__name__] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        fields = {field.name: field for field in dataclasses.fields(self)}
        if name not in fields:
            raise AttributeError(f"{type(self).__name__} has no {name!r}; it has {list(fields)}")
        check = fields[name].metadata["check"]
        super().__setattr__(name, check(f"{type(self).__name__}'s {name}", value))

    def parameters(self, step: int) -> dict[str, float]:
        """The numbers that `apply` may name. Whatever is the same for all rows belongs here."""
        return dict(vars(self))

    @classmethod
    def _copy_of(cls, argument: str, rule: object) -> Self:
        if not isinstance(rule, cls) or type(rule) not in _BUILT_IN.values():
            names = [name for kind, name in _BUILT_IN if kind == cls.kind]
            raise TypeError(
                f"{argument} must be a rule from emberstore.{cls.kind} ({', '.join(names)}), "
                f"not {_checks.show(rule)}"
            )
        return dataclasses.replace(rule)

    def _to_data(self) -> dict[str, Any]:
        return {"rule": type(self).__name__, **vars(self)}

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Self:
        settings = dict(data)
        name = settings.pop("rule")
        rule_type = _BUILT_IN.get((cls.kind, name))
        if rule_type is None:
            raise VersionError(
                f"this release has no emberstore.{cls.kind} rule {_checks.show(name)}; "
                "upgrade emberstore"
            )
        return cls._copy_of("rule", rule_type(**settings))
