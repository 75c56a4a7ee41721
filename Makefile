PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard kernels/cpu/native/*)

.PHONY: serve test test-slow fuzz lint

serve: .venv/has-client,pdf,video
	$(BIN)/vlm-server serve $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest $(ARGS)

test-slow: .venv/has-dev
	$(BIN)/pytest -m slow $(ARGS)

fuzz: .venv/has-fuzz
	$(BIN)/python tests/fuzz/requests_fuzzer.py $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

# torch goes first and alone, so that pip's variables decide which build it is.
.venv/torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

.venv/has-%: .venv/torch $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
