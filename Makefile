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

gpu-check: $(VENV)/.test
	$(PYTEST) -m gpu
	$(BIN)/python benchmarks/gpu.py $(ARGS)

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.run
	$(PIP) --editable ".[$*]"
	touch $@
