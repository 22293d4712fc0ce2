PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 50051
# Unless set: 8000, or any free port if that is taken.
HTTP_PORT ?= $(TOKENLOOM_HTTP_PORT)

BIN := .venv/bin
PIP := $(BIN)/pip install --constraint constraints.txt
# Tests and scripts call the tools by name. scripts/toolchains.sh fills .tools.
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin
# Without micromamba, the tests that need valkey-server are skipped.
VALKEY := $(if $(shell command -v valkey-server),,$(if $(shell command -v micromamba),.tools/bin/valkey-server))

.PHONY: install run test test-large test-kernels lint format stubs clients bench gpu-check soak

install: .venv/has-runtime $(BIN)/tokenloom

# Without the driver, or without a GPU, nvidia-smi lists none.
run: install $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),.venv/has-cuda)
	@exec $(BIN)/python scripts/run.py "$(MODEL)" "$(PORT)" "$(HTTP_PORT)"

# Tests often wait on other processes, so three workers fill two cores.
# Reordered by their number of tests, the slowest files would come last and leave a core idle.
test: install .venv/has-test $(VALKEY)
	$(BIN)/pytest -m "not large" --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test-large: install .venv/has-test $(VALKEY)
	$(BIN)/pytest -m large $(ARGS)

test-kernels: install .venv/has-test
	$(BIN)/pytest tests/kernels $(ARGS)

# mypy reads the types of optional packages such as matplotlib.
lint: install .venv/has-test .venv/has-lint
	scripts/lint.sh

format: .venv/has-lint
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

stubs: $(BIN)/pip
	scripts/stubs.sh

clients: examples/go/build/chat

# The script builds Go last, so this file stands for all three.
examples/go/build/chat: $(wildcard protos/tokenloom/v1/* examples/*/*.go examples/*/*.ts examples/*/*.java) \
		buf.gen.yaml scripts/clients.sh | .venv/has-lint
	scripts/clients.sh

bench: install .venv/has-test $(VALKEY)
	$(BIN)/python -m benchmarks.cpu $(ARGS)

# A GPU machine often has no network, so a Python that already has torch and CuPy is used as it is.
gpu-check:
	@python=$(PYTHON); $$python -c 'import cupy, torch' 2>/dev/null || \
		{ python=$(BIN)/python; $(MAKE) install .venv/has-test .venv/has-cuda; } && \
		$$python -m benchmarks.gpu.check $(ARGS)

soak: install .venv/has-test $(VALKEY)
	$(BIN)/python -m benchmarks.soak $(ARGS)

# `create` would delete what scripts/toolchains.sh has put there.
.tools/bin/valkey-server:
	micromamba $(if $(wildcard .tools/conda-meta),install,create) --yes --quiet --prefix "$(CURDIR)/.tools" \
		--channel conda-forge valkey-server

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: set PYTHON")'
	$(PYTHON) -m venv .venv

# Dependency groups came with pip 25.1.
.venv/has-pip: | $(BIN)/pip
	$(BIN)/pip install --quiet "pip>=25.1"
	@touch $@

.venv/has-runtime: pyproject.toml constraints.txt | .venv/has-pip
	$(PIP) --group frontend --group executor
	@touch $@

.venv/has-test .venv/has-lint .venv/has-cuda: .venv/has-%: pyproject.toml constraints.txt | .venv/has-runtime
	$(PIP) --quiet --group $*
	@touch $@

# Editable, so it needs installing again only when the list of packages changes.
$(BIN)/tokenloom: pyproject.toml | .venv/has-runtime
	$(PIP) --quiet --quiet --no-deps --editable .
