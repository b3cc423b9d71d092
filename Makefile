PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow lint schemas lock bench

demo: $(READY)
	$(BIN)/shardsage demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -q -m slow -n 2 --dist loadfile --ignore tests/test_hosts.py
	$(BIN)/pytest -q -m slow -o faulthandler_timeout=2800 tests/test_hosts.py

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

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c .ci/constraints.txt -e '.[dev]'
	$(BIN)/python -m shardsage.install_dgl
	touch $@
