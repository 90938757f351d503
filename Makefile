PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test lint benchmark asan neon build

train: build  ## train a small model on generated Motif graphs
	$(BIN)/python -m moefast.train --dataset motif --preset small

test: build
	$(BIN)/python -m pytest

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: build
	$(BIN)/python -m pytest benchmarks --benchmark-only

asan:  ## the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
	$(MAKE) -j2 -f csrc/tests/Makefile OUT=build/asan \
		SETS="$(if $(filter x86_64,$(shell uname -m)),avx2 avx512,neon)" \
		FLAGS_EXTRA="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"

neon:  ## the C++ tests for 64-bit Arm; needs g++-aarch64-linux-gnu and qemu-user
	$(MAKE) -j2 -f csrc/tests/Makefile OUT=build/neon SETS=neon FLAGS_EXTRA="-O2 -static" \
		CXX=aarch64-linux-gnu-g++ RUNNER=qemu-aarch64

build: $(VENV)/installed  ## ninja compiles only what has changed
	@$(BIN)/python setup.py --quiet build_ext --inplace

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 "setuptools>=70.1" pybind11 ninja
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@
