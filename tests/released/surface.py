"""Print the public names and signatures, one a line, as surface.txt pins them.

    python -m tests.released.surface --pin

With `--pin` the new lines are added to that file. No line ever leaves it, so a signature that has
gained arguments is there in each of its forms.

Stand-ins take the frameworks' places, so the list is the same whichever of them are installed.
"""

import abc
import ast
import dataclasses
import enum
import importlib
import importlib.machinery
import inspect
import re
import sys
import textwrap
import types
import typing
from pathlib import Path

PINNED = Path(__file__).with_name("surface.txt")
FRAMEWORKS = ("keras", "lightning", "mindspore", "paddle", "tensorflow", "torch", "torchrec")
MODULES = [
    "emberstore",
    *(f"emberstore.{name}" for name in ("admit", "init", "optim", "random", "tools")),
    *(f"emberstore.{name}" for name in ("distributed", "nn", "compat.mxrec", "compat.paddle")),
    *(f"emberstore.nn.{name}" for name in ("torch", "tensorflow", "paddle", "mindspore")),
    *(f"emberstore.nn.{name}" for name in ("lightning", "torchrec")),
]
OPERATORS = {
    f"__{name}__" for name in ["bool", "call", "contains", "enter", "exit", "getitem", "len"]
}
MADE_BY_THE_LIBRARY = {"Table", "ShardedTable", "BaseEmbeddingTable", "StaticEmbTable", "Sampler"}


class StandIn(abc.ABCMeta):
    """Anything from a framework: it can be subclassed, called or used as a decorator."""

    def __getattr__(cls, name):
        if name.startswith(("__", "_abc")) or is_ours(cls):
            raise AttributeError(name)
        setattr(cls, name, stand_in(f"{cls.__name__}.{name}"))
        return getattr(cls, name)

    def __call__(cls, *arguments, **_):
        if len(arguments) == 1 and is_ours(arguments[0]):
            return arguments[0]
        return stand_in(f"{cls.__name__}()")

    def __repr__(cls):
        return cls.__name__


def stand_in(name):
    return StandIn(name, (), {})


class StandInImporter:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in FRAMEWORKS:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        root = stand_in(module.__name__)
        module.__getattr__ = lambda name: getattr(root, name)


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("emberstore")


def signature(function, *, bound=False):
    """Without annotations, which may be corrected."""
    given = list(inspect.signature(function).parameters.values())[bound:]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in given])
    return str(bare).replace("<built-in function time>", "time.time")


def bases(kind, public):
    """The nearest that a program can name."""
    for base in kind.__bases__:
        if base in public or not (is_ours(base) or base in (object, typing.Generic, abc.ABC)):
            yield base.__name__
        else:
            yield from bases(base, public)


def attributes_set_by(constructor):
    if constructor.__code__.co_filename.startswith("<"):  # a dataclass's
        return
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and ast.unparse(node.value) == "self":
            yield node.attr


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        return {field.name: field.type for field in dataclasses.fields(kind)}
    return typing.get_type_hints(kind) if issubclass(kind, tuple) else {}


def members(kind):
    found = {}
    for owner in filter(is_ours, reversed(kind.__mro__)):
        if inspect.isfunction(constructor := vars(owner).get("__init__")):
            found |= dict.fromkeys(attributes_set_by(constructor), "")
        for name, value in vars(owner).items():
            if isinstance(value, property):
                found[name] = ", settable" if value.fset else ""
            elif isinstance(value, staticmethod | classmethod):
                found[name] = signature(getattr(owner, name))
            elif inspect.isfunction(value):
                found[name] = signature(value, bound=True)
            else:
                found[name] = ""
    found |= dict.fromkeys(fields_of(kind), "")
    return {n: text for n, text in found.items() if not n.startswith("_") or n in OPERATORS}


def describe_class(name, kind, public, reports):
    parents = ", ".join(bases(kind, public))
    yield f"{name}: class" + (f" of {parents}" if parents else "")
    if issubclass(kind, tuple):
        yield f"{name}: unpacks as {', '.join(kind._fields)}"
    elif is_ours(kind.__init__) and not (kind in reports or kind.__name__ in MADE_BY_THE_LIBRARY):
        yield name + signature(kind.__init__, bound=True)
    listed = dict.fromkeys(kind.__members__, "") if issubclass(kind, enum.Enum) else members(kind)
    for member, text in sorted(listed.items()):
        yield f"{name}.{member}{text}"
    for field, annotation in fields_of(kind).items():  # a report's parts are read through it
        for part in (annotation, *typing.get_args(annotation)):
            if dataclasses.is_dataclass(part) and part not in public:
                yield from (f"{name}.{field} has .{member}" for member in sorted(members(part)))


def describe_library():
    named = {
        f"{module}.{name}": getattr(sys.modules[module], name)
        for module in MODULES
        for name in sorted(importlib.import_module(module).__all__)
    }
    public = {value for value in named.values() if isinstance(value, type)}
    # Programs read these and do not make them, so they may gain fields.
    reporting = r"emberstore\.(store\.(stats|lag)|tools\.(?!stressing\.options))"
    reports = {
        kind
        for kind in public
        if dataclasses.is_dataclass(kind) and re.match(reporting, kind.__module__)
    }
    for name, value in named.items():
        if isinstance(value, type):
            yield from describe_class(name, value, public, reports)
        elif isinstance(value, types.ModuleType):
            yield f"{name}: module"
        elif callable(value):
            yield name + signature(getattr(value, "py_func", value))
        else:
            yield f"{name} = {value!r}"


def describe_command():
    import typer.main

    from emberstore.tools.cli import app

    group = typer.main.get_command(app)
    for prefix, command in {"": group, **{f" {n}": c for n, c in group.commands.items()}}.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        yield " ".join([f"$ emberstore{prefix}", *(p.name.upper() for p in arguments)])
        for option in sorted(set(command.params) - set(arguments), key=lambda p: p.opts):
            value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            default = "required" if option.required else f"default {option.default!r}"
            flags = "/".join(option.opts + option.secondary_opts)
            yield f"$ emberstore{prefix} {flags}{value}, {default}"


if __name__ == "__main__":
    sys.meta_path.insert(0, StandInImporter())
    lines = [*describe_library(), *describe_command()]
    if sys.argv[1:] == ["--pin"]:
        all_lines = dict.fromkeys([*PINNED.read_text().splitlines(), *lines])
        PINNED.write_text("".join(f"{line}\n" for line in all_lines))
    else:
        print(*lines, sep="\n")
