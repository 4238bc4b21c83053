PYTHON ?= python3
# One thread each, since two workers share the machine.
PYTEST = OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses 2 --dist worksteal
# Stages find `python` on PATH, so the environment has to be on it.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

IS_NEW_ENOUGH = -c "import sys; sys.exit(sys.version_info < (3, 11))"
TOO_OLD = calitune needs Python 3.11 or newer, which $(PYTHON) is not. \
	Name one, as in: make run PYTHON=python3.12

.PHONY: install run test test-all lint bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@test ! -d .venv/bin || .venv/bin/python $(IS_NEW_ENOUGH) 2>/dev/null || rm -rf .venv
	@test -d .venv || $(PYTHON) $(IS_NEW_ENOUGH) || { echo "$(TOO_OLD)" >&2; exit 1; }
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }
	.venv/bin/python -m pip install --constraint constraints.txt --editable ".[dicom,heic,hf,onnx,parquet,web,dev]"
	touch $@

run: install
	.venv/bin/dvc repro

test: install
	$(PYTEST) -m "not slow"

# After `make test`, ONLY=slow runs the rest.
test-all: install
	$(PYTEST) -m "$(ONLY)"

# For example: make bench ARGS="training --table path/to/small.csv"
bench: install
	.venv/bin/python -m benchmarks $(ARGS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
