"""Runs the manual's examples from their own text: python docs/scripts/run_examples.py [FOLDER]

A block with a title is saved as that file, `sh` and `python` blocks are run, and each line of a
`text` block must have been printed by the block before it, but for its numbers. Commands go through
the command line's entry point in this process, which saves importing torch for each.

FOLDER must be new. It keeps the reports, and the notebook with its outputs.
"""

import io
import re
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import nbformat
from nbclient import NotebookClient
from pages import DOCS, Block, blocks

from skysieve.cli import main as command_line

FOLDERS = {
    "first": ["first-analysis.md", "python.md", "paper.md"],
    "notebook": ["tutorial.ipynb"],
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
    """In a Jupyter kernel of this Python. The copy with its outputs is kept."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, kernel_name="python3").execute()
    nbformat.write(notebook, path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    if not any("image/png" in output.get("data", {}) for output in outputs):
        sys.exit(f"{path.name} showed no figure.")


def run_all(root: Path) -> None:
    for folder, pages in FOLDERS.items():
        (root / folder).mkdir(parents=True)
        for page in pages:
            start = time.monotonic()
            with chdir(root / folder):
                (run_page if page.endswith(".md") else run_notebook)(DOCS / page)
            print(f"== {page}: {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_all(Path(sys.argv[1] if len(sys.argv) > 1 else scratch).resolve())
