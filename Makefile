PYTHON ?= python3
BIN := .venv/bin
FOR_USE := .venv/.installed
FOR_TESTS := .venv/.installed-for-tests

.PHONY: quickstart test lint install

quickstart: $(FOR_USE)
	$(BIN)/python quickstart.py

test: $(FOR_TESTS)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(FOR_USE)

$(FOR_USE): pyproject.toml requirements.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Xihe needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -r requirements.txt -e .
	touch $@

$(FOR_TESTS): $(FOR_USE)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test,lint]"
	touch $@
