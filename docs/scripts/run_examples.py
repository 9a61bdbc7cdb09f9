"""Runs the manual's examples from their own text: python docs/scripts/run_examples.py [FOLDER]

A block with a title is saved as that file, `sh` and `python` blocks are run, and each line of a
`text` block must have been printed by the block before it, but for its numbers. Commands go through
the command line's entry point in this process, which saves importing torch for each.

FOLDER must be new. It keeps the reports, and the notebook's figures.
"""

import ast
import io
import json
import re
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from matplotlib.figure import Figure
from pages import DOCS, Block, blocks

from skysieve.cli import main as command_line

FOLDERS = {
    "first": ["first-analysis.md", "python.md", "tutorial.ipynb"],
    "own": ["own-maps.md"],
}
"""The pages of one folder share its run, and go in this order."""


def run_command(words: list[str]) -> None:
    if words[0] != "skysieve":
        sys.exit(f"An example may run skysieve alone, not {words[0]}.")
    with patch.object(sys, "argv", words):
        try:
            command_line()
        except SystemExit as stop:
            if stop.code:
                sys.exit(f"{' '.join(words)} ended with status {stop.code}.")


def without_numbers(text: str) -> str:
    return re.sub(r"-?\d+(\.\d+)?", "#", " ".join(text.split()))


def run_block(block: Block, names: dict) -> str:
    """Returns what it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        if block.file:
            Path(block.file).write_text(block.text, encoding="utf-8")
        elif block.language == "python":
            exec(compile("\n" * block.line + block.text, block.page, "exec"), names)
        for words in block.commands:
            run_command(words)
    return printed.getvalue()


def run_page(page: Path) -> None:
    names, printed = {}, ""
    for block in blocks(page):
        if block.language != "text":
            print(printed := run_block(block, names), end="")
            continue
        for line in block.text.splitlines():
            if without_numbers(line) not in without_numbers(printed):
                sys.exit(f"{block} shows a line that was not printed:\n{line}")


def run_notebook(path: Path) -> None:
    """As Jupyter does, it shows the value of each cell's last line."""
    names = {}
    for number, cell in enumerate(json.loads(path.read_text(encoding="utf-8"))["cells"]):
        if cell["cell_type"] != "code":
            continue
        where = f"{path.name}, cell {number}"
        tree = ast.parse("".join(cell["source"]).replace("%matplotlib inline", ""), where)
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, where, "exec"), names)
        value = last and eval(compile(ast.Expression(last), where, "eval"), names)
        if isinstance(value, Figure):
            value.savefig(f"{path.stem}-{number}.png")
        elif value is not None:
            print(repr(value))


def run_all(root: Path) -> None:
    for folder, pages in FOLDERS.items():
        (root / folder).mkdir(parents=True)
        for page in pages:
            start = time.process_time()
            with chdir(root / folder):
                (run_page if page.endswith(".md") else run_notebook)(DOCS / page)
            print(f"== {page}: {time.process_time() - start:.0f} s of CPU time", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_all(Path(sys.argv[1] if len(sys.argv) > 1 else scratch).resolve())
