PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-release test-long test-jax lint

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/croco-jax train --config=demo --workdir=runs/demo

test: $(VENV)/.dev-installed
	$(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder -m "not (release or long or cuda)"

test-release: $(VENV)/.dev-installed
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -m release

test-long: $(VENV)/.dev-installed
	$(BIN)/pytest --numprocesses=2 -m long

# The oldest version of every dependency that setup.cfg allows, and the newest, each in an
# environment with the cuda extra.
test-jax: test-jax-oldest test-jax-newest
test-jax-oldest: WITH_PYTHON := 3.11
test-jax-oldest: WITH_VERSIONS := --resolution=lowest-direct "jax==0.10.0"
test-jax-oldest: MORE_TESTS = $(DEPENDENCY_TESTS)
test-jax-newest: WITH_PYTHON := >=3.12
test-jax-newest: WITH_VERSIONS := "jax==0.12.*"
JAX_TESTS := tests/test_specimens.py $(patsubst %,tests/models/test_%.py,models croco_parity) \
	$(patsubst %,tests/training/test_%.py,gpu_program precision devices accelerators step logs distributed) \
	tests/training/test_compilation_cache.py
# These use the other dependencies: images, pair datasets, packs, buckets and COLMAP.
DEPENDENCY_TESTS := tests/formats tests/geometry tests/utils/test_buckets.py tests/data/test_pipeline.py \
	$(patsubst %,tests/prepare/test_%.py,pairs_from_mesh pairs_from_video pack hints) \
	tests/matching/test_two_view.py $(patsubst %,tests/localization/test_localize.py::test_a_%, \
	walk_gives_the_true_motions_and_all_output_files stopped_run_resumes_to_the_same_result)

test-jax-%: $(VENV)/.dev-installed
	$(BIN)/uv venv --quiet --allow-existing --no-project --no-python-downloads \
		--python="$(WITH_PYTHON)" $(VENV)/jax-$*
	$(BIN)/uv pip install --quiet --upgrade --python=$(VENV)/jax-$* --editable ".[cuda]" $(WITH_VERSIONS)
	$(BIN)/uv pip install --quiet --python=$(VENV)/jax-$* hypothesis pillow-heif psutil pytest pytest-xdist
	$(VENV)/jax-$*/bin/python -c "import jax_cuda12_plugin"  # Or the GPU tests would skip.
	JAX_PLATFORMS=cpu $(VENV)/jax-$*/bin/pytest --numprocesses=2 -m "not (release or long)" \
		$(JAX_TESTS) $(MORE_TESTS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck launch/*.sh .ci/run
