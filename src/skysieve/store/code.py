"""Recognise an edit to a user's own class, without storing its code."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from skysieve.store.files import digest

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
"""Digests are of bytecode, so they can be compared within one version of Python only."""

_CACHES: dict[int, Any] = {}
"""Containers that were empty when first seen. What a run puts in them is no edit."""


def _contents(value: Any, module: str, scope: dict[str, Any]) -> list[Any]:
    """What `value` is made of. `scope` has the globals that its code may name."""
    match value:
        case dict() | list() | set() if not value or id(value) in _CACHES:
            _CACHES[id(value)] = value
        case dict():
            return list(value.items())
        case tuple() | list():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=repr)
        case CodeType():
            named = [i.argval for i in dis.get_instructions(value) if i.opname == "LOAD_GLOBAL"]
            return [value.co_code, value.co_names, value.co_consts, *map(scope.get, named)]
        case property():
            return [value.fget]
        case cached_property():
            return [value.func]
        case partial():
            return [value.func, value.args, value.keywords]
        case _ if getattr(value, "__module__", None) != module:
            pass
        case FunctionType():
            enclosed = [getattr(value, "__wrapped__", None)]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # it is not assigned yet
                    enclosed.append(cell.cell_contents)
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *enclosed]
        case type():
            members = [x for name, x in vars(value).items() if callable(x) or name[:2] != "__"]
            return [*value.__bases__, *members]
        case _:  # an instance of a user's class, or a decorated function
            return [type(value), getattr(value, "__wrapped__", getattr(value, "__dict__", None))]
    return []


def _parts(value: Any, module: str, seen: dict[int, Any], scope: dict[str, Any]) -> Iterator[str]:
    if value is None or isinstance(value, int | float | complex | str | bytes | PurePath):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield repr(value.tolist()) if value.dtype.hasobject else digest(value.tobytes())
    elif isinstance(value, tuple) or id(value) not in seen:  # equal tuples may be one object
        seen[id(value)] = value
        scope = value.__globals__ if isinstance(value, FunctionType) else scope
        for part in _contents(value, module, scope):
            yield from _parts(part, module, seen, scope)


def code_digest(kind: type) -> str:
    """Of a class, and the values, functions and classes that it names. Imports are not followed."""
    own = [c for c in kind.__mro__ if c.__module__.partition(".")[0] not in ("skysieve", "abc")]
    return digest(repr([list(_parts(c, c.__module__, {}, {})) for c in own[:-1]]).encode())
