PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/export.done
	$(BIN)/edge-adapt demo

test: $(VENV)/dev.done
	$(BIN)/pytest -rs

# mypy finds a package by its folder's name, so export/ is linked under its import name.
lint: $(VENV)/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typed && ln -sfn "$(CURDIR)/export" $(VENV)/typed/edge_adapt_export
	MYPYPATH=$(VENV)/typed:tools $(BIN)/mypy -p edge_adapt -p edge_adapt_export $(patsubst tools/%.py,-m %,$(wildcard tools/*.py))
	$(BIN)/lint-imports --no-cache

$(VENV)/%.done: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
