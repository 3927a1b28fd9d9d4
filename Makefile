PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint fleet servers

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed servers
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal $(TESTS)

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
