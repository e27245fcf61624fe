PYTHON ?= python3
TORCH ?= torch==2.13.0
TORCH_NPU ?= torch-npu==2.13.0
BIN := .venv/bin

# For `test-versions`. Delete the folder to move on to a newer torch.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.15
VERSIONS ?= .venv-versions

# The dev install compiles nothing, so each module must be cached when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-versions test-npu test-arm torch-npu lint

demo: .venv/.runtime
	$(BIN)/mxarray compare

# Two test processes run at once, and their OpenMP threads would spin against each other.
test test-quick test-versions test-npu test-arm: export OMP_NUM_THREADS = 1

test: .venv/.dev torch-npu
	$(BIN)/pytest -n 2 --dist worksteal
	$(MAKE) -j 2 --output-sync test-npu

# Two cases of every test that is not slow. tests/conftest.py says which are.
test-quick: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal --quick

# Not part of CI. These tests need only the `test` extra, and hold what depends on torch's internals.
# The file that is left out needs JAX, from the `dev` extra.
VERSION_TESTS ?= tests/core tests/cpu tests/files tests/releases tests/transforms tests/test_nn.py tests/test_projection.py \
	--ignore tests/transforms/test_against_jax.py

test-versions: test-version-oldest test-version-newest

test-version-%: $(VERSIONS)/%/.installed
	$(<D)/bin/python -c "import sys, torch; print('Python', sys.version.split()[0], 'torch', torch.__version__)"
	$(<D)/bin/python -m pytest -n 2 --dist worksteal --quick --with-slow $(VERSION_TESTS)

$(VERSIONS)/oldest/.installed: WITH_PYTHON = $(OLDEST_PYTHON)
$(VERSIONS)/oldest/.installed: WITH_TORCH = torch==2.9.1
$(VERSIONS)/newest/.installed: WITH_PYTHON = $(NEWEST_PYTHON)
$(VERSIONS)/newest/.installed: WITH_TORCH = torch
$(VERSIONS)/oldest/.installed $(VERSIONS)/newest/.installed: pyproject.toml
	test -d $(@D) || $(WITH_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile "$(WITH_TORCH)" --editable ".[test]"
	touch $@

# The real torch_npu on a stand-in for CANN. A process can imitate only one chip and release.
test-npu: test-npu-950 test-npu-A2 test-old-cann-950 test-old-cann-A2

test-npu-%: .venv/.dev torch-npu
	$(BIN)/python -m tests.cann --chip $* -m pytest tests/npu

test-old-cann-%: .venv/.dev torch-npu
	$(BIN)/python -m tests.cann --chip $* --cann 9.0 -m pytest tests/npu -k "double or card_rules or cost or verify or doctor"

# Not part of CI. The cpu kernels as aarch64 code under qemu, on a CPU with the dot-product extension and on
# one without. `make test-arm ARM_TESTS=tests/cpu/test_search.py` runs every case of one file.
# The file that is left out imitates an AVX-512 kernel, which Arm never runs.
ARM_TESTS ?= --quick tests/arm tests/cpu tests/primitives tests/attention/test_attention.py \
	--ignore tests/cpu/test_bfloat16_dot.py

test-arm:
	$(MAKE) -j 2 --output-sync test-arm-neoverse-n1 test-arm-cortex-a72

test-arm-%: .venv/.dev
	$(BIN)/python -m tests.arm --cpu $* $(ARM_TESTS)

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
