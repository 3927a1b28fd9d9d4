PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
LOWEST_TESTS := tests/test_dependencies.py tests/compatibility tests/scoring/test_diffusers_parts.py \
	tests/scoring/test_diffusers_lora.py tests/scoring/test_diffusers_hub.py \
	tests/training/test_live_generator.py \
	tests/training/test_drop_in.py::test_it_works_in_a_collection_and_can_be_copied

.PHONY: demo test test-lowest lint fleet servers

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed servers
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal $(TESTS)

# The same product, on the oldest version of each library that pyproject.toml allows.
test-lowest: .venv-lowest/installed servers
	OMP_WAIT_POLICY=passive .venv-lowest/bin/pytest --numprocesses 2 $(LOWEST_TESTS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fleet: .venv/demo.installed servers
	@exec $(BIN)/python deploy/local_fleet.py

servers:
	deploy/install-programs.sh redis-server:redis-server weed:seaweedfs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@

.venv-lowest/installed: pyproject.toml tests/support/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/support/lowest.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt \
		--editable ".[diffusers,flower,parquet,tensorboard,torchmetrics]" hypothesis psutil pytest-timeout pytest-xdist
	touch $@
