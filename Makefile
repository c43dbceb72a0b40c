# Needs only Python 3.11+ and make, and for the tests a C++ compiler.
# Choose the interpreter with `make PYTHON=python3.13 ...`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: figures test test-slow lint benchmarks gpu-report

figures: $(VENV)/.installed
	@for name in figure4 figure7 figure10; do \
		$(BIN)/rescrl run configs/$$name.toml --out figures/$$name --overwrite --brief || exit; \
	done
	@echo
	@echo "These runs use the paper's step sizes and budgets, at which ResPG-PD oscillates around the"
	@echo "optimum, as the paper shows. Those budgets can stop short of this library's tolerance of 1e-6,"
	@echo "so NOT_CONVERGED in a folder's summary.csv is expected, and is no sign of a faulty install."

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile -m "not slow"

# Emulated GPU kernels, several processes, derivatives, long runs and other people's simulators.
test-slow: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --editable '.[slow-tests]'
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --editable '.[benchmarks]'
	$(BIN)/python benchmarks/run.py

# It installs nothing, so that it works with no network. It needs the package's `cuda` extra.
gpu-report:
	@PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_report.py $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
