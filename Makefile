PYTHON ?= python3
BIN := .venv/bin
# NVFlare starts `python3` for sites and trainers, so the environment has to come first on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# The tests start hundreds of processes, which would each compile all that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-fast test-lowest lint poc bench

demo: .venv/installed
	$(BIN)/nvflare-tensor-stream run digits

poc: .venv/installed
	$(BIN)/nvflare-tensor-stream poc digits

# mypy uses one core, so the tests run beside it.
test: .venv/installed-dev
	$(MAKE) --no-print-directory -j2 lint test-all

# Simulations mostly sleep, so more workers than cores finish sooner.
test-all: .venv/installed-dev
	$(BIN)/pytest -q -n 4 --dist loadgroup

test-fast: .venv/installed-dev
	$(BIN)/pytest -q -n auto --dist loadgroup -m "not job and not slow"

# The oldest release that pyproject.toml allows of each dependency, in an environment of its own.
test-lowest: .venv/installed-dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install -q --python .venv/lowest --resolution lowest-direct -r pyproject.toml --extra transformers --extra lora
	$(BIN)/uv pip freeze -q --python .venv/lowest > .venv/lowest/held.txt
	$(BIN)/uv pip install -q --python .venv/lowest -c .venv/lowest/held.txt -e '.[test]' 'pyarrow<22' # later ones need NumPy 2
	.venv/lowest/bin/pytest -q -n auto --dist loadgroup -m "not job and not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed-dev
	$(BIN)/python -m pip install -q torch==2.13.0 -e '.[bench]'
	$(BIN)/python -m benchmarks.rounds

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q torch==2.13.0 -e .
	touch $@

# uv is much quicker than pip, but pip fetches torch, since only pip's settings may name a build for this machine.
.venv/installed-dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile --no-deps torch==2.13.0 uv
	$(BIN)/uv pip install -q --python $(BIN)/python torch==2.13.0 -e '.[dev]'
	touch .venv/installed $@
