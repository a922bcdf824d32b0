# Each target sets up what it needs in .venv. To use an environment of your own, pass PYTHON=python.
PYTHON ?= .venv/bin/python
# What pip installs first, so that a CPU build or another version can be chosen: TORCH='torch==2.13.0'.
TORCH ?= torch
OWN_VENV := $(filter .venv/bin/python,$(PYTHON))
needs = $(if $(OWN_VENV),.venv/has-$(1))

.PHONY: demo test lint bench gpu-checks

demo: $(call needs,demo)
	PYTHONPATH=. $(PYTHON) examples/demo.py

test: $(call needs,test)
	$(PYTHON) -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(call needs,test)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(call needs,bench)
	$(PYTHON) -m pytest benches

gpu-checks: $(call needs,bench)
	$(PYTHON) -m benches.gpu_checks

.venv/bin/python:
	python3 -m venv .venv

.venv/has-%: pyproject.toml | .venv/bin/python
	$(PYTHON) -m pip install --quiet '$(TORCH)'
	$(PYTHON) -m pip install --quiet --editable '.[$*]'
	touch $@
