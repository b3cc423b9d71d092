PYTHON ?= python3.11
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow lint schemas bench

demo: $(READY)
	$(BIN)/shardsage demo

test: $(READY)
	$(BIN)/pytest -q

test-slow: $(READY)
	$(BIN)/pytest -q -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

schemas: $(READY)
	$(BIN)/python -m shardsage.schemas .

bench: $(READY)
	$(BIN)/python -m benchmarks.compare

# torch goes first and alone, so that pip keeps the tested build when it resolves the rest.
$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
