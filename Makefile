# Each target sets up .venv first. VARIANT is the extra that brings TensorRT: make demo VARIANT=tensorrt-cu12
PYTHON ?= python3
# FLAVOUR is the older name of VARIANT.
FLAVOUR ?= rtx
VARIANT ?= $(FLAVOUR)
INSTALL ?= pip install
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := .venv/ready-$(VARIANT)
DEMO_READY := .venv/demo-ready-$(VARIANT)

.PHONY: demo test test-slow lint sweep full-size bench

$(READY): EXTRA := dev
$(DEMO_READY): EXTRA := demo
$(READY) $(DEMO_READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m $(INSTALL) --quiet --editable ".[$(EXTRA),$(VARIANT)]"
	$(BIN)/python -c "open('$@', 'w')"

demo: $(DEMO_READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

sweep: $(READY)
	$(BIN)/python -m benchmarks.sweep --jobs 2 --json sweep.json

full-size: $(READY)
	$(BIN)/python -m benchmarks.full_size --plain --speed-page docs/speed.md

bench: $(READY)
	$(BIN)/python -m benchmarks.features --page docs/speed.md
	$(BIN)/python -m benchmarks.new_sizes --page docs/speed.md
	$(BIN)/python -m benchmarks.speed tuned guards others end-to-end --page docs/speed.md
