"""The layers, and what each may know."""

import ast
import re
from collections import Counter
from pathlib import Path

import skysieve

ORDER = """errors devices streams progress store geometry io parameters config parallel training
simulations survey systematics stage summaries inference checks recipes report examples analysis
running cobaya figures __init__ cli __main__"""
LAYERS = ORDER.split()
ROOT = Path(skysieve.__file__).parent
SOURCES = {
    path.relative_to(ROOT).with_suffix("").as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in ROOT.rglob("*.py")
}


def nodes(*kinds):
    for module, tree in SOURCES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, kinds))


def imports():
    """Each module, and the parts of each dotted name that it imports."""
    for module, node in nodes(ast.Import, ast.ImportFrom):
        parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((module, (parent + alias.name).split(".")) for alias in node.names)


def layer(module):
    return LAYERS.index(module.partition("/")[0])


def test_imports_run_downward():
    for module, (package, *inside) in imports():
        if package == "skysieve" and inside and inside[0] != "__version__":
            assert layer(inside[0]) <= layer(module), module


def test_only_recipes_and_the_configuration_know_the_presets():
    asking = {module for module, node in nodes(ast.Attribute) if node.attr == "preset"}
    naming = {
        module
        for module, node in nodes(ast.Constant)
        if re.fullmatch("(camels|des)-paper.*", str(node.value))
    }
    allowed = ("recipes/", "config/", "store/format2")
    assert asking and not [m for m in asking | naming if not m.startswith(allowed)]


def test_nothing_above_the_summaries_asks_which_geometry_it_has():
    kinds = {"Box", "Patch", "Flat", "Sphere", "Vector", "SmoothedBox", "SmoothedSphere"}
    for module, node in nodes(ast.Call, ast.Compare):
        if layer(module) > layer("summaries"):
            text = ast.unparse(node)
            is_type_test = text.startswith("isinstance(") and kinds & {*re.findall(r"\w+", text)}
            assert not is_type_test, module
            assert not re.search(r"kind (==|!=|in) .*'(box|patch|sphere|vector)'", text), module


def test_one_module_knows_format_2():
    assert [module for module, name in imports() if "format2" in name] == ["store/folder"]


def test_nothing_imports_pickle_a_test_oracle_or_a_private_name_of_a_library():
    for module, name in imports():
        assert name[0] not in {"pickle", "sbi", "tarp", "exact_field"}, module
        assert not any(re.match("_[a-zA-Z]", part) for part in name), module
    for module, node in nodes(ast.Attribute):
        assert not re.match(r"(torch|np|zuko|hp|h5py)\.(\w+\.)*_[a-z]", ast.unparse(node)), module


def test_no_class_name_is_used_twice():
    names = Counter(node.name for _, node in nodes(ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
