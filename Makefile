PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow gpu

demo: $(VENV)/installed
	$(BIN)/gkde-train
	$(BIN)/oddl-train

test: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/installed
	$(BIN)/pytest -n 2 -m slow

# It installs nothing, so it runs in an environment that has jax[cuda] and the test and peers extras.
gpu:
	$(PYTHON) -c "import jax; jax.devices('gpu')"
	timeout 240 $(PYTHON) -m pytest -q tests/test_density.py tests/test_layers.py tests/test_bank.py \
		tests/test_confidence.py::test_three_samples_in_each_of_many_classes_do_not_look_like_two \
		tests/test_store.py -k "not test_store or format_1"
	timeout 340 $(PYTHON) -m benchmarks.speed --brief --output=runs/gpu.md

$(VENV)/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[onnx,test]"
	touch $@
