"""Recognise an edit to a user's own class, without storing its code."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from skysieve.store.files import key_of

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
"""Digests are of bytecode, so they can be compared within one version of Python only."""


def _parts(value: Any, module: str, seen: set[int], scope: dict[str, Any]) -> Iterator[str]:
    """What defines `value`. `scope` has the globals that its code may name."""
    inner: list[Any] = []
    if value is None or isinstance(value, int | float | complex | str | bytes):
        yield repr(value)
    elif isinstance(value, tuple):
        inner = list(value)
    elif isinstance(value, CodeType):
        inner = [value.co_code, value.co_names, value.co_consts, *map(scope.get, value.co_names)]
    elif isinstance(value, property):
        inner = [value.fget]
    elif isinstance(value, staticmethod | classmethod):
        inner = [value.__func__]
    elif id(value) not in seen and getattr(value, "__module__", None) == module:
        seen.add(id(value))
        if isinstance(value, FunctionType):
            inner, scope = [value.__code__, value.__defaults__], value.__globals__
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # it is not assigned yet
                    inner.append(cell.cell_contents)
        elif isinstance(value, type):
            members = vars(value).items()
            inner = [x for name, x in members if callable(x) or not name.startswith("__")]
    for part in inner:
        yield from _parts(part, module, seen, scope)


def code_digest(kind: type) -> str:
    """Of a class's own methods, and the constants, functions and classes that they name.

    It does not follow imports, and leaves out what can change in place, such as a list.
    """
    own = [base for base in kind.__mro__ if not base.__module__.startswith("skysieve.")]
    users = [base for base in own if base.__module__ not in ("abc", "builtins")]
    return key_of([list(_parts(base, base.__module__, set(), {})) for base in users])
