"""Read a configuration from TOML, and explain what is wrong with it."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from skysieve.config.analysis import Config
from skysieve.config.sections import Section
from skysieve.errors import InputError, suggest
from skysieve.io.cells import read_text
from skysieve.io.memory import InMemory, paths_in

S = TypeVar("S", bound=Section)
IN_MEMORY = {
    "simulations": ("fields", "parameters", "groups"),
    "geometry": ("mask", "entry_scales"),
    "observations": ("fields", "parameters", "groups"),
    "contaminations": ("fields", "reference", "groups"),
    "external": ("chain",),
}
"""The keys that may hold an object in place of a file's name, by section."""

NAMED = ("observations", "contaminations", "external")
"""The sections whose entries have names."""

TOML_HINT = (
    "Use a decimal point and straight quotes. Write a path with /, and true, false and inf in "
    "lower case. Retype a line that may hold a no-break space."
)


def _explain(error: Any) -> str:
    """One of pydantic's errors, under the key that the user wrote."""
    where = [str(part) for part in error["loc"]]
    if where[:1] in (["simulations"], ["geometry"], ["catalogue"]):
        del where[1:2]  # the kind, which pydantic adds to the path
    where = [part for part in where if not re.fullmatch(r"str|bool|(list|literal)\[.*", part)]
    if where[1:2] == ["shells"]:
        del where[2:3]
    match error["type"]:
        case "value_error":
            message = str(error["ctx"]["error"])
        case "missing":
            message = "this key is required"
        case "union_tag_not_found":
            message = "the key 'kind' is required"
        case "union_tag_invalid":
            kinds = error["ctx"]["expected_tags"].replace("'", "").split(", ")
            message = f"unknown kind {error['ctx']['tag']!r}. {suggest(error['ctx']['tag'], kinds)}"
        case "model_type" | "model_attributes_type" | "dict_type":
            examples = {"priors": "uniform = [0.1, 0.5]", "observations": 'fields = "sky.npy"'}
            message = f"this must be a table, such as {{ {examples.get(where[0], 'key = value')} }}"
        case "string_pattern_mismatch":
            message = "GetDist cannot take a label with #, ! or a line break; for \\, use 'quotes'"
        case "int_type" | "float_type" | "bool_type" if isinstance(error["input"], str):
            message = f"{error['msg']}, not the text {error['input'][:60]!r}. Leave out the quotes"
        case _:
            message = f"{error['msg']}, not {str(error['input'])[:60]!r}"
    return f"{'.'.join(where)}: {message}" if where else message


def _as_toml(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Python's settings in TOML's types. What stands where a file would stays in memory."""
    section, key = path[:1], path[-1:]
    is_file = key and key[0] in IN_MEMORY.get(section[0], ())
    is_file = is_file and len(path) == 2 + (section[0] in NAMED)
    is_file = is_file or path == ("geometry", "mask", "file")
    if is_file and not paths_in(value) and not (key == ("mask",) and isinstance(value, Mapping)):
        return value if isinstance(value, InMemory) else InMemory(".".join(path), value)
    if isinstance(value, Mapping):
        return {k: _as_toml(x, (*path, k)) for k, x in value.items() if x is not None}
    if isinstance(value, np.ndarray | np.generic):
        return _as_toml(value.tolist(), (*path, ""))
    if isinstance(value, list | tuple):
        return [_as_toml(x, (*path, "")) for x in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse_config(data: Mapping[str, Any], source: Path | str) -> Config:
    return parse(Config, data, source)


def parse(kind: type[S], data: Mapping[str, Any], source: Path | str) -> S:
    try:
        return kind.model_validate(_as_toml(data))
    except ValidationError as error:
        # Where a key takes one file or a list, a bad list is not also a bad file name.
        found = [e for e in error.errors() if "str" not in e["loc"] or type(e["input"]) is not list]
        faults = [_explain(fault) for fault in (found or error.errors())[:4]]
        raise InputError("\n".join(f"{source}: {fault}" for fault in faults)) from None


def read_config(path: Path) -> Config:
    text = read_text(path)
    try:
        return parse_config(tomllib.loads(text), path)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))  # or else it is at the end
        line = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        raise InputError(
            f"{path} is not valid TOML: {error}\n    {line.strip()[:100]}\n{TOML_HINT}"
        ) from None


def open_config(config: str | Path | Mapping[str, Any]) -> tuple[Config, Path]:
    """From a TOML file or a dict. Also gives the folder that its paths are relative to."""
    if isinstance(config, Mapping):
        return parse_config(config, "The configuration"), Path()
    if not isinstance(config, str | os.PathLike):
        raise InputError(
            f"The configuration must be a path or a dict, not {type(config).__name__}."
        )
    return read_config(Path(config)), Path(config).parent
