# Each target installs what it needs into .venv.
PYTHON = python3
MODEL = HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT = Why is the sky blue?
ARGS =
export MODEL PROMPT

BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# A stamp is named after the dependencies, so that changing a tool's settings installs nothing.
STAMP := .venv/installed-$(firstword $(shell sed '/^\[tool\./,$$d' pyproject.toml | cksum))

.PHONY: run test lint test-peer bench

run: $(STAMP)-base
	@$(BIN)/plait run "$$MODEL" "$$PROMPT" $(ARGS) < /dev/null

# The workers fill the cores, so torch gets one thread in each. Files run in their own order: by default those with
# the fewest tests go last, and some of them are the slowest.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder $(ARGS)

lint: $(STAMP)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two compile llama.cpp, which takes a C++ compiler and some minutes.
test-peer: $(STAMP)-dev $(STAMP)-peer
	$(BIN)/pytest -m peer $(ARGS)

bench: $(STAMP)-peer
	$(BIN)/python benchmarks/table.py $(ARGS)

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "plait needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv .venv || { rm -f $@; false; }

$(STAMP)-%: | .venv/pyvenv.cfg
	@echo "Installing plait's $* packages into .venv" >&2
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.$(if $(filter base,$*),,[$*])' >&2
	@$(BIN)/python -m compileall -q src
	@touch $@ $(STAMP)-base
