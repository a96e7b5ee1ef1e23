# Every target first does the set-up that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
SET_UP := $(PYTHON) scripts/bootstrap.py
# The workers fill the cores. More threads of torch's would only wait for each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
# Hand-written C++. Files with Jinja are left out, since clang-format cannot parse them.
CPP = $(shell find templates codegen tests benchmarks examples \
	-name '*.hpp' -o -name '*.cpp' -o -name '*.h' -o -name '*.hip')
unexport CPP  # To other tools it names the C preprocessor.

.PHONY: demo test slow lint format conformance installation engines

demo:
	@$(SET_UP)
	$(BIN)/python generate.py
	$(BIN)/python generate.py verify demo

test:
	@$(SET_UP) dev
	$(PYTEST) --numprocesses=auto --maxprocesses=8 --dist=worksteal -m "not slow"

slow:
	@$(SET_UP) dev
	$(PYTEST) --numprocesses=auto --maxprocesses=8 --dist=worksteal -m slow

lint:
	@$(SET_UP) dev
	$(BIN)/python generate.py --check
	$(BIN)/ruff check .
	$(BIN)/black --check --quiet --diff .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

# To format only some files: make format CPP="a.hpp b.hpp"
format:
	@$(SET_UP) dev
	$(BIN)/clang-format -i $(CPP)

# To test with fewer of AMD's back ends: make conformance ROCM_RELEASES="7.1 7.2"
conformance:
	@$(SET_UP) dev conformance
	$(PYTEST) --numprocesses=auto --maxprocesses=8 --dist=loadgroup tests/conformance

# Installs a wheel, a git URL and the pre-commit hook into scratch environments.
installation:
	@$(SET_UP) dev
	$(PYTEST) tests/installation

# Runs vLLM and SGLang on the installed plugin. Their wheels go into the cache, not into .venv.
engines:
	@$(SET_UP) dev conformance
	$(PYTEST) tests/engines
