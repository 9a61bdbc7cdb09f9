PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint docs

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/skysieve demo --out runs/demo

# The tests' networks are small, so two processes beat two threads.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup

# The manual goes to build/manual/index.html. Its examples are then run from its own text.
docs: install
	$(BIN)/mkdocs build
	OMP_NUM_THREADS=1 $(BIN)/python docs/scripts/run_examples.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
