PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=

BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
INSTALL := $(BIN)/pip install --quiet --config-settings=build-dir=build/editable \
	--config-settings=cmake.define.STOKER_THIS_MACHINE_ONLY=ON --editable

.PHONY: run test test-full test-gpu bench bench-gpu lint soak

run: .venv/.serving
	$(BIN)/stoker serve $(MODEL) $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-full: lint
	$(BIN)/pytest -m "full or not full" $(ARGS)

test-gpu: .venv/.testing
	STOKER_TEST_GPU=1 $(BIN)/pytest -m gpu $(ARGS)

bench: .venv/.testing
	$(BIN)/python -u benchmarks/reproduce.py $(ARGS)

bench-gpu: .venv/.testing
	$(BIN)/python benchmarks/gpu.py $(ARGS)

soak: .venv/.testing
	$(BIN)/python tests/soak.py $(ARGS)

lint: .venv/.testing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serving: $(SOURCES) | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.testing: $(SOURCES) | $(BIN)/pip
	$(INSTALL) '.[test]'
	touch $@ .venv/.serving
