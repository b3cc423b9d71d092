PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow lint schemas lock bench

demo: $(READY)
	$(BIN)/shardsage demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -q -m slow -o faulthandler_timeout=2800

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

schemas: $(READY)
	$(BIN)/python -m shardsage.schemas .

# What CI and clusters install: the versions that .venv has now.
lock: $(READY)
	$(BIN)/python .ci/lock.py

bench: $(READY)
	$(BIN)/python -m benchmarks.compare

# torch goes first and alone, so that pip keeps the tested build when it resolves the rest.
$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -c .ci/constraints.txt -e '.[dev]'
	touch $@
