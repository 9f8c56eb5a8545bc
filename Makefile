VENV := .venv
BIN := $(VENV)/bin
# The GPU targets install nothing: they use the environment if there is one, and else this machine's Python.
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
SOURCES := pyproject.toml setup.py $(wildcard csrc/*)
PIP := $(BIN)/python -m pip install --quiet --no-compile

.PHONY: demo test lint bench gpu-check gpu-sweep

demo: $(VENV)/.installed
	rm -rf build/demo
	$(BIN)/apmg-fast data synthesize --out build/demo/data
	$(BIN)/apmg-fast train --data build/demo/data --model apmg_tiny --recipe demo --out build/demo/run
	$(BIN)/apmg-fast evaluate build/demo/run/model.safetensors --data build/demo/data
	$(BIN)/apmg-fast link --data build/demo/data/test --from build/demo/run --epochs 10 --out build/demo/people

test: $(VENV)/.developer $(VENV)/oldest-triton/.installed
	APMG_OLDEST_TRITON=$(CURDIR)/$(VENV)/oldest-triton $(BIN)/python -m pytest -q -n logical --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.developer
	mkdir -p build
	$(BIN)/python -m pytest -q bench --benchmark-json=build/bench-raw.json $(ARGS)
	rm -f build/bench.json
	$(BIN)/python -m bench.results build/bench.json build/bench-raw.json
	$(BIN)/python -m bench.report build/bench.json build/bench.svg

gpu-check:
	PYTHONPATH=.:kernels $(PYTHON) -m bench.gpu_check $(ARGS)

gpu-sweep:
	PYTHONPATH=.:kernels $(PYTHON) -m bench.gpu_check sweep

$(BIN)/python:
	python3 -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(PIP) -e .
	touch $@

$(VENV)/.developer: $(SOURCES) | $(BIN)/python
	$(PIP) -e ".[dev]"
	touch $(VENV)/.installed $@

# Triton 3.6's interpreter needs NumPy before 2.4.
$(VENV)/oldest-triton/.installed: | $(BIN)/python
	$(PIP) --no-deps --upgrade --target $(@D) "triton==3.6.0; sys_platform == 'linux'" "numpy<2.4"
	touch $@
