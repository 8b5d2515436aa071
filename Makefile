PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
ALIBI_VENV ?= .venv-alibi
BIN = $(VENV)/bin
# Wheels only, so that nothing is compiled. lime and grad-cam are pure Python and have no wheel.
# uv is several times faster than pip.
PIP_INSTALL = python -m uv pip install -q --only-binary :all: --no-binary xaudit,lime,grad-cam
# uv leaves bytecode to the first import. Without it, each subprocess would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# Two processes of one thread each: idle OpenMP threads would spin on the other's core.
PYTEST = pytest -q -n 2 --dist loadfile

.PHONY: demo test lint alibi test-alibi test-install benchmarks check-python

demo: $(VENV)/base
	$(BIN)/xaudit demo

test: $(VENV)/dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) --ignore tests/parity/test_alibi.py

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# alibi needs transformers 4, so it has its own environment.
alibi: $(ALIBI_VENV)/alibi

test-alibi: $(ALIBI_VENV)/alibi
	$(ALIBI_VENV)/bin/$(PIP_INSTALL) -e ".[dice]" pytest
	OMP_NUM_THREADS=1 $(ALIBI_VENV)/bin/pytest -q -W ignore::DeprecationWarning:gast.astn \
		tests/parity/test_alibi.py \
		tests/contracts/test_explainer_contract.py -k "alibi or anchors"

test-install: check-python
	PYTHON=$(PYTHON) .ci/install

benchmarks: $(VENV)/dev
	$(BIN)/$(PIP_INSTALL) -e ".[benchmarks]"
	$(BIN)/python -m benchmarks.speed

check-python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null || { \
		echo "xaudit needs Python $(PYTHON_VERSION), but '$(PYTHON)' is missing or older."; \
		echo "Install it with 'uv python install $(PYTHON_VERSION)' or from python.org,"; \
		echo "or name an interpreter: make PYTHON=/path/to/python$(PYTHON_VERSION)"; \
		exit 1; }

$(VENV)/base: pyproject.toml .python-version | check-python
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q uv
	$(BIN)/$(PIP_INSTALL) -e .
	touch $@

$(VENV)/dev: $(VENV)/base
	$(BIN)/$(PIP_INSTALL) -e ".[torch,text,vision,files,challengers,dask,dev]"
	$(BIN)/$(PIP_INSTALL) --no-deps dice-ml raiutils  # its xgboost would overwrite xgboost-cpu
	$(BIN)/$(PIP_INSTALL) --no-deps grad-cam ttach  # its OpenCV would overwrite that of Quantus
	touch $@

# alibi is written for Keras 2. The .pth file selects it whenever this environment's Python starts.
$(ALIBI_VENV)/alibi: pyproject.toml .python-version | check-python
	$(PYTHON) -m venv $(ALIBI_VENV)
	$(ALIBI_VENV)/bin/pip install -q uv
	$(ALIBI_VENV)/bin/$(PIP_INSTALL) -e ".[alibi]"
	$(ALIBI_VENV)/bin/$(PIP_INSTALL) --no-deps alibi==0.9.6
	cd $(ALIBI_VENV)/lib/python3*/site-packages && \
		echo 'import os; os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")' > legacy_keras.pth
	touch $@
