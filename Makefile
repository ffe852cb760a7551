PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/demo.stamp
	$(BIN)/fastfusion train demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/dev.stamp
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*)

.venv/demo.stamp: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/dev.stamp: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/demo.stamp
