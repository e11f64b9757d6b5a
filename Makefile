PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: run test test-sweeps lint bench gpu-check

run: $(VENV)/.run
	$(BIN)/bitlathe run "$(MODEL)" "$(PROMPT)" --weights int4_g32 < /dev/null

test: $(VENV)/.test
	$(PYTEST) -m "not sweep"

test-sweeps: $(VENV)/.test
	$(PYTEST) -m sweep

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/compare.py $(ARGS)

# It takes the PyTorch that $(PYTHON) has, and adds only those of the tests' tools that are missing.
gpu-check: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(PYTHON) -m pip install --quiet --disable-pip-version-check pytest pytest-xdist hypothesis gguf transformers
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal -m gpu; tested=$$?; \
	$(PYTHON) benchmarks/gpu.py $(ARGS) && exit $$tested

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.run
	$(PIP) --editable ".[$*]"
	touch $@
