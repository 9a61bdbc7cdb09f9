"""A MkDocs hook that writes the references of the keys and the commands from the code."""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import ModuleType

import typer
from typer.testing import CliRunner

from skysieve.cli import app
from skysieve.config.analysis import Config
from skysieve.config.sections import Section

SCHEMA = Config.model_json_schema()
TYPES = {"string": "text", "boolean": "true or false"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
SIZES = {"Items": "items", "Properties": "entries"}


def subclasses(model: type) -> Iterator[type]:
    for child in model.__subclasses__():
        yield child
        yield from subclasses(child)


MODELS = {model.__name__: model for model in subclasses(Section)}


@cache
def classes(module: ModuleType) -> dict[str, ast.ClassDef]:
    body = ast.parse(inspect.getsource(module)).body
    return {node.name: node for node in body if isinstance(node, ast.ClassDef)}


def meanings(model: type) -> dict[str, str]:
    """The docstring under each key, which Python does not keep."""
    found = {} if model.__base__ is Section else meanings(model.__base__)
    for key, after in pairwise(classes(inspect.getmodule(model))[model.__name__].body):
        if isinstance(key, ast.AnnAssign) and isinstance(after, ast.Expr):
            found[key.target.id] = " ".join(after.value.value.split())
    return found


def choices(schema: dict) -> list[dict]:
    """The members of a union, without None."""
    members = schema.get("anyOf") or schema.get("oneOf")
    if members:
        return [choice for member in members for choice in choices(member)]
    return [] if schema.get("type") == "null" else [schema]


def tables(schema: dict, path: str) -> Iterator[tuple[str, str]]:
    """The models that a key may hold, each with its path in the file."""
    for choice in choices(schema):
        if "$ref" in choice:
            yield choice["$ref"].rpartition("/")[2], path
        elif "items" in choice:
            yield from tables(choice["items"], path)
        elif "additionalProperties" in choice:
            yield from tables(choice["additionalProperties"], f"{path}.NAME")


def kind_of(model: str) -> str | None:
    return SCHEMA["$defs"][model]["properties"].get("kind", {}).get("const")


def literal(value: object) -> str:
    return f"`{json.dumps(value)}`"


def limits(schema: dict) -> list[str]:
    found = [f"{sign} {schema[key]:,.10g}" for key, sign in BOUNDS.items() if key in schema]
    for suffix, unit in SIZES.items():
        least, most = schema.get(f"min{suffix}"), schema.get(f"max{suffix}")
        if most:
            found.append(f"{most} {unit}" if least == most else f"≤ {most} {unit}")
        elif least:
            found.append("not empty" if least == 1 else f"≥ {least} {unit}")
    return found


def describe(schema: dict) -> str:
    """A type in words, with its limits."""
    words = []
    for choice in choices(schema):
        if "$ref" in choice:
            model = choice["$ref"].rpartition("/")[2]
            text = f"[{kind_of(model) or 'table'}](#{model.lower()})"
        elif "enum" in choice or "const" in choice:
            text = ", ".join(map(literal, choice.get("enum") or [choice["const"]]))
        elif choice["type"] == "array":
            text = f"list of {describe(choice['items'])}"
        elif choice["type"] == "object":
            text = f"NAME = {describe(choice['additionalProperties'])}"
        else:
            text = TYPES.get(choice["type"], choice["type"])
        words.append(f"{text} ({', '.join(limits(choice))})" if limits(choice) else text)
    return " or ".join(words)


def section(name: str, schema: dict, path: str, seen: set[str]) -> Iterator[str]:
    """A model's table, and then those of the models in it that have none yet."""
    seen.add(name)
    title = f"`[{path}]`" if path else "The top level"
    if path and (kind := kind_of(name)):
        title += f": {kind}"
    level = "###" if "." in path.removesuffix(".NAME") else "##"
    yield f"\n{level} {title} {{#{name.lower()}}}\n\n{schema['description']}\n"
    yield "| key | type and limits | default | meaning |\n|---|---|---|---|"
    said = {"kind": "Selects this table."} | meanings(MODELS[name])
    for key, entry in schema["properties"].items():
        if key not in said:
            raise ValueError(f"{name}.{key} needs a docstring, for the manual.")
        value = entry.get("default")
        default = "" if value in (None, []) or isinstance(value, dict) else literal(value)
        if key in schema.get("required", ()):
            default = "required"
        yield f"| `{key}` | {describe(entry)} | {default} | {said[key]} |"
    for key, entry in schema["properties"].items():
        for model, inner in tables(entry, f"{path}.{key}".lstrip(".")):
            if model not in seen:
                yield from section(model, SCHEMA["$defs"][model], inner, seen)


def keys() -> Iterator[str]:
    return section("Config", SCHEMA, "", set())


def commands() -> Iterator[str]:
    for name in typer.main.get_command(app).commands:
        shown = CliRunner().invoke(app, [name, "--help"], prog_name="skysieve")
        if shown.exit_code:
            raise ValueError(f"skysieve {name} --help failed.") from shown.exception
        yield f"\n## {name}\n\n```text\n{shown.output.strip()}\n```"


def on_page_markdown(markdown: str, **_: object) -> str:
    for write in (keys, commands):
        if (marker := f"<!-- {write.__name__} -->") in markdown:
            markdown = markdown.replace(marker, "\n".join(write()))
    return markdown
