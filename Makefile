PYTHON ?= python3
BIN := .venv/bin
# Most of a test's time goes to starting processes, on one core.
IN_PAIRS := --numprocesses 2 --dist loadfile
TORCH ?= 2.13.0
LOWEST ?= .venv/lowest
ARM := .venv/arm
# The last release whose aarch64 wheel on PyPI is a CPU build.
ARM_TORCH ?= 2.10.0
BUILD_INPUTS := pyproject.toml setup.py $(wildcard kernels/cpu/native/*)

.PHONY: serve test test-slow test-lowest test-image test-ray test-clients test-gptq test-speculators test-trainium test-arm check-device device-wheels soak test-load test-limits sanitize fuzz lint

serve: .venv/has-client,pdf,video
	$(BIN)/vlm-server serve $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest $(IN_PAIRS) $(ARGS)

test-slow: .venv/has-dev
	$(BIN)/pytest $(IN_PAIRS) -m slow --ignore tests/deploy/test_image.py $(ARGS)

test-lowest: $(LOWEST)/ready
	$(LOWEST)/bin/pytest $(IN_PAIRS) $(ARGS)

test-image: .venv/has-dev
	$(BIN)/pytest -m slow tests/deploy/test_image.py $(ARGS)

test-ray: .venv/has-dev,ray
	$(BIN)/pytest tests/api/cluster/on_ray.py $(ARGS)

test-clients: .venv/has-dev .venv/clients/ready
	.venv/clients/bin/pytest tests/clients $(ARGS)

test-gptq: .venv/has-dev .venv/gptq/ready .venv/auto-round/ready
	PYTHONPATH=.venv/gptq $(BIN)/pytest tests/kernels/with_gptqmodel.py $(ARGS)
	PYTHONPATH=.venv/auto-round $(BIN)/pytest tests/kernels/with_auto_round.py $(ARGS)

test-speculators: .venv/has-dev .venv/speculators/ready
	PYTHONPATH=.venv/speculators $(BIN)/pytest tests/runner/with_speculators.py $(ARGS)

test-trainium: .venv/has-dev,stablehlo
	$(BIN)/pytest tests/neuron/lowering.py tests/neuron/tutorial.py $(ARGS)

# On x86 Debian, with g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/has-dev $(ARM)/built
	$(BIN)/python tests/arm/inner_loops.py
	PYTHONPATH=tests/support $(BIN)/python tests/arm/kernel_tests.py $(ARGS)
	$(BIN)/pytest --capture=no tests/arm/served.py

# In the active environment, which must have the accelerator's own torch. The rest comes from our
# `dev` extra, or with WHEELS=FOLDER from what `device-wheels` has gathered.
check-device:
	$(PYTHON) $(if $(WHEELS),tests/device/wheels.py check $(WHEELS),tests/device/check.py) $(ARGS)

device-wheels: .venv/has-dev
	$(BIN)/python tests/device/wheels.py gather $(or $(WHEELS),wheels) $(ARGS)

soak: .venv/has-dev
	$(BIN)/python tests/soak/soak.py $(ARGS)

test-load: .venv/has-dev
	$(BIN)/python tests/soak/crowd.py
	$(BIN)/python tests/soak/scale.py

test-limits: .venv/has-dev
	$(BIN)/python tests/soak/limits.py $(ARGS)

sanitize: .venv/has-dev
	$(BIN)/python tests/kernels/sanitize.py memory $(ARGS)
	$(BIN)/python tests/kernels/sanitize.py threads $(ARGS)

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
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

.venv/has-%: .venv/torch $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# The lowest version that pyproject.toml admits of each direct dependency, but for torch.
$(LOWEST)/ready: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet torch==$(TORCH) 'uv>=0.10'
	echo torch > $(LOWEST)/excluded.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --upgrade \
		--excludes $(LOWEST)/excluded.txt --requirements pyproject.toml --extra dev
	$(LOWEST)/bin/pip install --quiet --no-deps --editable .
	touch $@

$(ARM)/python: pyproject.toml tests/arm/environment.py | .venv/torch
	$(BIN)/python tests/arm/environment.py $(ARM) --torch $(ARM_TORCH)

# Only setup.py is emulated: it calls aarch64-linux-gnu-g++, which here is the cross compiler.
$(ARM)/built: $(ARM)/python $(BUILD_INPUTS)
	$(ARM)/python setup.py --quiet egg_info build_ext --inplace --force
	touch $@

# GPTQModel would replace torch. Its packing code needs only these, and the dev extra.
.venv/gptq/ready: | .venv/torch
	$(BIN)/pip install --quiet --no-deps --target .venv/gptq gptqmodel==7.7.0 defuser==0.0.28 \
		device-smi==0.5.7 logbar==0.4.15 pypcre==0.6.4 threadpoolctl==3.8.0 tokenicer==0.0.14
	touch $@

.venv/auto-round/ready: | .venv/torch
	$(BIN)/pip install --quiet --no-deps --target .venv/auto-round auto-round==0.16.1 py-cpuinfo==9.0.0
	touch $@

# speculators would replace transformers. Its models need only the dev extra.
.venv/speculators/ready: | .venv/torch
	$(BIN)/pip install --quiet --no-deps --target .venv/speculators speculators==0.9.0
	touch $@

# The clients' pins would fight with ours. guidellm needs torch.
.venv/clients/ready: tests/clients/requirements.txt
	$(PYTHON) -m venv .venv/clients
	.venv/clients/bin/pip install --quiet torch==$(TORCH)
	.venv/clients/bin/pip install --quiet --requirement $<
	touch $@
