PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install -c constraints.txt

.PHONY: install demo test test-slow test-nodes launch benchmarks-tiny lint wheel

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null || { \
	  echo "tmlc-dist needs Python $(PYTHON_VERSION), and '$(PYTHON)' is missing or is another version."; \
	  echo "Install it with 'uv python install $(PYTHON_VERSION)' or from https://www.python.org/downloads/,"; \
	  echo "or give its path: make PYTHON=/path/to/python$(PYTHON_VERSION)"; exit 1; } >&2
	$(PYTHON) -m venv --clear .venv

.venv/runtime-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) -e .
	touch $@

# imbalanced-learn's SMOTE works on the latest scikit-learn, but its dependency sklearn-compat would downgrade it.
.venv/development-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) -e ".[dev]"
	$(PIP_INSTALL) --no-deps imbalanced-learn sklearn-compat
	touch .venv/runtime-installed $@

install: .venv/development-installed

demo: .venv/runtime-installed
	$(BIN)/tmlc train --workers 2

# The tests that start Ray mostly wait, so the others run beside them.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m "not slow and not nodes"

# Sweeps, folds and other long jobs on Ray.
test-slow: install
	$(BIN)/pytest -m slow

# The tests that start and kill several Ray nodes.
test-nodes: install
	$(BIN)/pytest -m nodes tests/distributed

# A real `ray up` on three test hosts. It takes minutes, and needs Linux, root, openssh-server, rsync and iproute2.
launch: install
	unshare --net $(BIN)/python -m tests.distributed.launch

benchmarks-tiny: install
	$(BIN)/python -m benchmarks --tiny

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

wheel: install
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
