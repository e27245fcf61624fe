PYTHON ?= python3
TORCH ?= torch==2.13.0
TORCH_NPU ?= torch-npu==2.13.0
BIN := .venv/bin

# The dev install compiles nothing, so each module must be cached when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-npu torch-npu lint

demo: .venv/.runtime
	$(BIN)/mxarray compare

# Two test processes run at once, and their OpenMP threads would spin against each other.
test test-npu: export OMP_NUM_THREADS = 1

test: .venv/.dev torch-npu
	$(BIN)/pytest -n 2 --dist worksteal
	$(MAKE) -j 2 --output-sync test-npu

# The real torch_npu on a stand-in for CANN. A process can imitate only one chip and release.
test-npu: test-npu-950 test-npu-A2 test-old-cann-950 test-old-cann-A2

test-npu-%: .venv/.dev torch-npu
	$(BIN)/python -m tests.cann --chip $* -m pytest tests/npu

test-old-cann-%: .venv/.dev torch-npu
	$(BIN)/python -m tests.cann --chip $* --cann 9.0 -m pytest tests/npu -k "double or card_rules or cost or verify or doctor"

torch-npu: $(if $(MXARRAY_TORCH_NPU),,.venv/torch_npu/.installed)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy docs/generate.py docs/chart.py
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[hub]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch .venv/.runtime $@

# Kept off the environment's path: without CANN, an installed torch_npu breaks `import torch`.
.venv/torch_npu/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) "$(TORCH_NPU)"
	touch $@
