import ast
from pathlib import Path

import skysieve

ORDER = """errors sections devices streams progress storage geometry data survey training
compression inference checks workers pipeline report analysis figures __init__ cli __main__"""
LAYERS = ORDER.split()
ROOT = Path(skysieve.__file__).parent


def imports():
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield path, layer, node.module.split(".")
            elif isinstance(node, ast.Import):
                yield from ((path, layer, alias.name.split(".")) for alias in node.names)


def test_imports_run_downward():
    for path, layer, (package, *inside) in imports():
        if package == "skysieve" and inside:
            assert LAYERS.index(inside[0]) <= LAYERS.index(layer), path


def test_nothing_imports_pickle_or_a_test_oracle():
    used = {name[0] for *_, name in imports()}
    assert not used & {"pickle", "sbi", "tarp", "sklearn", "exact_field"}
