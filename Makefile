PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Each has a virtual environment of its own: MindSpore needs NumPy 1, and fails beside Paddle.
FRAMEWORKS := tensorflow paddle mindspore
VENVS ?= .venvs
# PyTorch shards the tables of an mxrec program.
TESTED_tensorflow := tensorflow==2.22.0 keras==3.16.0 torch==2.13.0
TESTED_paddle := paddlepaddle==3.3.1
TESTED_mindspore := mindspore==2.10.0

.PHONY: run ratings test test-all lint bench torture torture-bounds clean

# Train a click model. DATA=file reads a Criteo-format log instead of generating one.
run: $(VENV)/.core
	$(BIN)/python examples/click_model.py $(if $(DATA),--data "$(DATA)") $(ARGS)

# Factorize ratings in time order. DATA=file reads user::item::rating::time lines.
ratings: $(VENV)/.core
	$(BIN)/python examples/ratings.py $(if $(DATA),--data "$(DATA)") $(ARGS)

# One worker takes a whole file, so that its tests share their fixtures. Files go out in order, so
# that a worker starts the ranks of tests/distributed once. ARGS="-n 0" runs all in one process.
PYTEST := $(BIN)/python -m pytest -n logical --dist loadfile --no-loadscope-reorder

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

# As `test`, with the slow tests and the frameworks other than PyTorch. None of those may be skipped.
test-all: $(VENV)/.dev $(FRAMEWORKS:%=$(VENVS)/%/.ready)
	EMBERSTORE_ALL_FRAMEWORKS=1 \
	EMBERSTORE_PYTHON_TENSORFLOW=$(VENVS)/tensorflow/bin/python \
	EMBERSTORE_PYTHON_PADDLE=$(VENVS)/paddle/bin/python \
	EMBERSTORE_PYTHON_MINDSPORE=$(VENVS)/mindspore/bin/python \
	$(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

BENCHMARKS := training spill calls capacity policy layers small_batches first_run options \
	snapshots importing upkeep feeds disk precision accuracy budget lookahead retrieval recall \
	distributed serving gpu

# One after the other, even under make -j: nothing else may run while they are timed.
bench:
	for name in $(BENCHMARKS); do $(MAKE) bench-$$name || exit; done

bench-%: $(VENV)/.bench
	$(BIN)/python -m benchmarks.$* $(ARGS)

TORTURES := kills power full_disk interrupts damage fuzz limits threads processes tables soak \
	serving bounds installs

# Power cuts and full disks mount filesystems of their own, and so need root.
torture:
	for name in $(TORTURES); do $(MAKE) torture-$$name || exit; done

torture-bounds:
	NUMBA_BOUNDSCHECK=1 $(MAKE) test-all

torture-%: $(VENV)/.torture
	$(BIN)/python -m torture.$* $(ARGS)

clean:
	rm -rf $(VENV) $(VENVS) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The examples need only the library, so they do not wait for PyTorch to download.
$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@ $(VENV)/.core

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable ".[dev,bench]"
	touch $@

$(VENV)/.torture: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable ".[dev,torture]"
	touch $@

$(VENVS)/%/.ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[$*,test]" $(TESTED_$*)
	touch $@
