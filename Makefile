# Each target does all its own set-up, in $(VENV) and build/. It needs Python 3.11 and a C++ compiler.

PYTHON ?= python3
VENV ?= .venv
MODELS ?= build/models
DIST ?= dist

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(abspath $(VENV))

.PHONY: demo test test-all bench models wheels native lint lit format clean
.NOTPARALLEL:

demo: native  ## Compile a small transformer, and check it on the CPU and through PTX
	$(BIN)/python examples/demo.py

test: lint lit $(VENV)/.ptxas $(VENV)/.cuda-bindings  ## The checkers and the quick tests
	$(PYTEST)

test-all: lint lit $(VENV)/.ptxas $(VENV)/.cuda-bindings $(VENV)/.export  ## The same, with the long sweeps, real models and trial installs
	RABBET_MODELS="$${RABBET_MODELS:-$(abspath $(MODELS))}" $(PYTEST) -m ""

bench: native $(VENV)/.bench $(VENV)/.export $(MODELS)/smollm2_quantized_nbits.onnx $(MODELS)/llama.cpp/smollm2_Q8_0.gguf  ## Race ONNX Runtime, OpenVINO and llama.cpp
	$(BIN)/python bench/race.py --models $(MODELS)
	$(BIN)/python bench/cores.py --models $(MODELS)
	$(BIN)/python bench/lengths.py --models $(MODELS)
	$(BIN)/python bench/user_kernels.py
	$(BIN)/python bench/training.py
	$(BIN)/python bench/generate.py
	$(BIN)/python bench/startup.py --models $(MODELS)
	$(BIN)/python bench/host_time.py --models $(MODELS)
	$(BIN)/python bench/quantized.py --models $(MODELS)
	$(BIN)/python bench/tokens.py --models $(MODELS)
	$(BIN)/python bench/tuning.py --models $(MODELS)
	$(BIN)/python bench/exported.py --models $(MODELS)

models: $(MODELS)/smollm2_135m.onnx  ## Export the models of the benchmarks and the slow tests

# MLIR and LLVM come from their own wheels, so the dialect's library must not bring copies.
wheels: $(VENV)/.wheels  ## Build rabbet and rabbet-runtime into dist/, for machines with no compiler
	rm -rf build/wheels
	$(PIP) wheel --quiet --no-deps --wheel-dir build/wheels . ./runtime
	$(BIN)/auditwheel repair --exclude 'libMLIR*' --exclude 'libLLVM*' --wheel-dir $(DIST) build/wheels/*.whl

lint: native $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --cache-dir build/import-linter

lit: native $(VENV)/.dev
	$(BIN)/lit --succinct --verbose test

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --quiet --exit-zero
	$(BIN)/ruff format

# Built in place, where Python and mypy both find the libraries and the generated op classes.
# Ninja decides what is out of date.
native: build/dialects/build.ninja build/runtime/build.ninja
	@for part in dialects runtime; do \
	  $(BIN)/cmake --build build/$$part && \
	  $(BIN)/cmake --install build/$$part --prefix $$part >/dev/null || exit 1; \
	done

build/%/build.ninja: $(VENV)/.build
	$(BIN)/cmake --fresh -S $* -B build/$* -G Ninja --log-level=WARNING
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# An editable install of the Python alone, with one extra. `native` builds the rest.
INSTALL_EXTRA = $(PIP) install --quiet --config-settings=wheel.cmake=false \
  --config-settings=editable.mode=inplace --editable

$(VENV)/.build $(VENV)/.dev $(VENV)/.export $(VENV)/.wheels: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(INSTALL_EXTRA) ".[$*]"
	@touch $@

# A driver assembles PTX with the ptxas of its own release, so the tests use older ones too.
# Each has its own folder, since an environment holds only one version of a package.
$(VENV)/.ptxas: | $(BIN)/pip
	$(PIP) install --quiet --no-deps --upgrade --target $(VENV)/ptxas/12.8 "nvidia-cuda-nvcc-cu12==12.8.*"
	$(PIP) install --quiet --no-deps --upgrade --target $(VENV)/ptxas/13.0 "nvidia-cuda-nvcc==13.0.*"
	@touch $@

# The oldest that pyproject.toml allows. PyTorch's builds for CUDA 12 pin a version 12.
$(VENV)/.cuda-bindings: | $(BIN)/pip
	$(PIP) install --quiet --no-deps --upgrade --target $(VENV)/cuda-bindings/12.8 "cuda-bindings==12.8.0"
	@touch $@

# OpenVINO runs without the telemetry package that it asks for.
$(VENV)/.bench: pyproject.toml | $(BIN)/pip
	$(INSTALL_EXTRA) ".[bench]"
	$(PIP) install --quiet --no-deps openvino
	@touch $@

# This model is exported last.
$(MODELS)/smollm2_135m.onnx:
	$(MAKE) $(VENV)/.export
	$(BIN)/python bench/export_models.py $(MODELS)

$(MODELS)/smollm2_cached.onnx:
	$(MAKE) $(VENV)/.export
	$(BIN)/python bench/export_smollm2.py $(MODELS)

# This model is quantised last.
$(MODELS)/smollm2_quantized_nbits.onnx: $(MODELS)/smollm2_135m.onnx $(MODELS)/smollm2_cached.onnx | $(VENV)/.bench
	$(BIN)/python bench/quantize_models.py $(MODELS)

# This file is written last.
$(MODELS)/llama.cpp/smollm2_Q8_0.gguf: | $(VENV)/.build $(VENV)/.bench $(VENV)/.export
	$(BIN)/python bench/llama_cpp.py $(MODELS)

clean:
	rm -rf build dist
	find dialects runtime \( -name '*.so' -o -name '*.so.1' -o -name '_*_gen.py' \) -delete
