PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
OUT ?= build/prove-gpu

BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
EDITABLE := --config-settings=cmake.define.STOKER_THIS_MACHINE_ONLY=ON --editable
INSTALL := $(BIN)/pip install --quiet --config-settings=build-dir=build/editable $(EDITABLE)
LIST_TEST_PACKAGES := import tomllib; \
	project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], *project["optional-dependencies"]["test"], sep="\n")

# Every instruction set's kernels compile at once, so that the last has no core standing idle.
export CMAKE_BUILD_PARALLEL_LEVEL ?= 5

# Once `make gpu-wheels` has filled wheels/, the GPU targets need no network: they run in an
# environment that adds those wheels to the packages of $(PYTHON), torch and Triton among them.
# That environment has no CPU kernels, so nothing is compiled to make it.
WHEELS := $(wildcard wheels/*.whl)
OFFLINE := build/offline
OFFLINE_INSTALL := $(OFFLINE)/bin/python -m pip install --quiet --no-compile --no-index --find-links wheels
GPU_ENV := $(if $(WHEELS),$(OFFLINE),.venv)
pinned = $(shell grep -o '$(1)==[0-9.]*' pyproject.toml)
BUILDER := scikit-build-core
# The packer needs torch, which pip must neither fetch nor vet, so its other needs are named here.
PACKER := --no-deps $(call pinned,compressed-tensors)
GPU_TESTERS := httpx hypothesis pytest pytest-xdist $(call pinned,transformers) loguru psutil pydantic

.PHONY: run test test-full test-gpu prove-gpu bench bench-gpu gpu-wheels lint soak browser
.PHONY: lint-source

run: .venv/.serving
	$(BIN)/stoker serve $(MODEL) $(ARGS)

# pip, the linters and Chromium's install each keep only one core busy, so they run beside the compiler.
# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile the source.
test:
	$(MAKE) --no-print-directory --jobs 3 lint browser
	$(BIN)/python -m compileall -q src tests/support
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-full: .venv/.testing-full lint browser
	$(BIN)/pytest -m "full or not full" $(ARGS)

test-gpu: $(GPU_ENV)/.testing
	STOKER_TEST_GPU=1 $(GPU_ENV)/bin/python -m pytest -m gpu \
		--numprocesses logical --maxprocesses 8 $(ARGS)

# Its time limit counts from the start of make, so that it covers the install.
prove-gpu: BEGAN := $(shell date +%s)
prove-gpu: $(GPU_ENV)/.testing
	$(GPU_ENV)/bin/python -u benchmarks/prove_gpu.py --out "$(OUT)" --began $(BEGAN) $(ARGS)

bench: .venv/.testing-full
	$(BIN)/python -u benchmarks/reproduce.py $(ARGS)

bench-gpu: $(GPU_ENV)/.testing
	$(GPU_ENV)/bin/python -u benchmarks/gpu.py $(ARGS)

# NumPy is left to the GPU machine, whose other packages were built against its own.
gpu-wheels: DOWNLOAD = $(PYTHON) -m pip download --quiet --only-binary :all: --dest wheels $(ARGS)
gpu-wheels:
	$(DOWNLOAD) . $(BUILDER) $(GPU_TESTERS)
	$(DOWNLOAD) $(PACKER)
	rm wheels/numpy-*.whl

soak: .venv/.testing
	$(BIN)/python tests/soak.py $(ARGS)

browser: .venv/.test-packages
	@sh tests/install-chromium.sh $(BIN)/playwright || \
		echo "Chromium could not be installed, so the browser tests will be skipped."

lint: lint-source .venv/.testing
	$(BIN)/lint-imports --no-cache

lint-source: .venv/.test-packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serving: $(SOURCES) | $(BIN)/pip
	$(INSTALL) .
	touch $@ .venv/.stoker

.venv/.stoker: $(SOURCES) | $(BIN)/pip
	$(INSTALL) . --no-deps
	touch $@

.venv/.test-packages: pyproject.toml | $(BIN)/pip
	$(BIN)/python -c '$(LIST_TEST_PACKAGES)' > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@

.venv/.testing: .venv/.stoker .venv/.test-packages
	touch $@ .venv/.serving

.venv/.testing-full: $(SOURCES) | $(BIN)/pip
	$(INSTALL) '.[test,test-full]'
	touch $@ .venv/.stoker .venv/.test-packages .venv/.testing .venv/.serving

# --system-site-packages would miss the packages of a $(PYTHON) that is a virtual environment too.
$(OFFLINE)/.testing: $(SOURCES) $(WHEELS)
	$(PYTHON) -c 'import torch, triton'
	$(PYTHON) -m venv --without-pip $(OFFLINE)
	$(PYTHON) -P -c 'import sys; print(*sys.path, sep="\n")' > \
		"$$($(OFFLINE)/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(OFFLINE_INSTALL) $(BUILDER)
	$(OFFLINE_INSTALL) --no-build-isolation --config-settings=wheel.cmake=false \
		--editable . $(GPU_TESTERS)
	$(OFFLINE_INSTALL) $(PACKER)
	touch $@
