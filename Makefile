# `make demo` and `make test` first install the project into .venv, if it is not there yet.
PYTHON ?= $(firstword $(shell for p in python3.12 python3.11 python3 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null && echo $$p; done))
BIN := .venv/bin
TEST_WORKERS ?= 2

.PHONY: demo test lint

demo: .venv/installed
	test -e demo/generated/ratings.dat || $(BIN)/python -m benchmarks.generate demo/generated
	@echo "The demo's movies and ratings are generated, with a cluster structure. They are not MovieLens."
	$(BIN)/python process_movielens1m.py demo/generated demo/out
	rm -rf demo/run
	$(BIN)/python model.py demo/out --run-dir demo/run
	$(BIN)/python recommend.py demo/run --item "Saga3 Épisode 2" -k 5

# Each worker has one thread. Work stealing keeps a file's tests together, so that their fixtures
# are rarely built twice.
test: .venv/installed
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 \
		$(BIN)/python -m pytest --numprocesses $(TEST_WORKERS) --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "DGL needs Python 3.11 or 3.12, and neither is on the PATH." \
		"Get one with 'uv python install 3.12' or from python.org, or name it: make PYTHON=/path/to/python3.12"; exit 1; }
	$(PYTHON) -m venv .venv
