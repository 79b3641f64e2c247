PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check

# The tests start hundreds of interpreters, and each would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-targets test-vllm test-tools lint

# Compile a model's kernels for this CPU, and time it in 16, 8 and 4 bits. It downloads nothing.
run: $(VENV)/.installed
	$(BIN)/tecore speed

# ARGS goes to pytest, as in: make test ARGS="-k attention"
test: $(VENV)/.installed-dev
	$(MAKE) --jobs 3 --output-sync --no-print-directory lint test-tools $(VENV)/.installed-references
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# Every other target in every dtype, where `test` takes one. Emulation makes it slow.
test-targets: test-tools
	TECORE_TEST_ALL=1 $(BIN)/pytest --numprocesses 2 --dist worksteal \
		tests/targets/test_other_targets.py tests/attention/test_formats_on_targets.py $(ARGS)

# The vLLM plugin under real vLLM servers on loopback, in a venv of its own.
test-vllm: .venv-vllm/.installed
	.venv-vllm/bin/pytest tests/vllm_plugin/check_plugin.py $(ARGS)

.venv-vllm/.installed: pyproject.toml tests/vllm_plugin/setup.sh
	PYTHON=$(PYTHON) tests/vllm_plugin/setup.sh .venv-vllm
	touch $@

test-tools: $(VENV)/.installed-dev
	PYTHON=$(BIN)/python tests/tools/obtain.sh

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tecore

# pip is the last thing that venv writes, so a creation that failed midway is tried again.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(PIP) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(PIP) -e '.[dev]'
	touch $@ $(VENV)/.installed

# What the tests compare tecore with. transformers changes its cache interface between releases.
# The tests import a small part of them, so compiling every module would waste a minute.
$(VENV)/.installed-references: $(VENV)/.installed-dev
	$(PIP) --no-compile torch==2.13.0 'transformers~=5.27.0' compressed-tensors accelerate
	touch $@
