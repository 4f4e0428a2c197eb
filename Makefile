PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint schema

demo: .venv/.installed
	$(BIN)/bitwright demo

# Some tests start processes, and each would compile torch's source anew if no bytecode were kept.
test: lint
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(TESTS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: .venv/.installed
	$(BIN)/python -m grpc_tools.protoc -I src/bitwright/nnie -o src/bitwright/nnie/caffe.binpb caffe.proto

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@
