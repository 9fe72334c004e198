PYTHON ?= python$(shell cat .python-version)
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install demo test lint

install: .venv/installed

# The recipes name each program's path, because make itself does not search the exported PATH.
.venv/installed: pyproject.toml constraints.txt .python-version
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	.venv/bin/trainer train +exp=demo

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test: lint
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile --durations 10
