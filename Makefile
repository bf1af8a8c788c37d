PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo serve-demo kafka-demo test test-unit lint bench clean

demo: $(VENV)/core.stamp
	$(BIN)/streamiforest demo

serve-demo: $(VENV)/serve.stamp
	$(BIN)/streamiforest serve --demo

kafka-demo: $(VENV)/kafka.stamp
	$(BIN)/python -m scripts.kafka_demo

test: $(VENV)/dev.stamp
	$(BIN)/pytest --numprocesses auto --dist worksteal

test-unit: $(VENV)/dev.stamp
	$(BIN)/pytest --numprocesses auto --dist worksteal -m "not (kafka or browser or slow)"

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA and NAB point to labelled data; see docs/benchmarks.md.
bench: $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks $(if $(DATA),--data $(DATA)) $(if $(NAB),--nab $(NAB))

clean:
	rm -rf $(VENV) .broker dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each target installs only the extra that it needs.
$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	@touch $@
