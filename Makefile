PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint schema openvino rknn qnn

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

# Each takes three pretrained models through an engine: make rknn DATA=folder
openvino: .venv/.installed
	$(BIN)/python -m benchmarks.engines $@ $(DATA)

rknn qnn: %: .venv/.installed .venv-%/.installed
	$(BIN)/python -m benchmarks.engines $@ $(DATA) --python .venv-$@/bin/python

# These two pin other versions of NumPy, ONNX and torch than ours.
PACKAGES_rknn := rknn-toolkit2==2.5.* setuptools<81
PACKAGES_qnn := onnxruntime-qnn==2.7.* onnx
.venv-rknn/.installed .venv-qnn/.installed: .venv-%/.installed:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --no-compile $(foreach each,$(PACKAGES_$*),'$(each)')
	touch $@

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@
