# Every target does its own set-up, in .venv. `make` lists them.

VENV ?= .venv
SYSTEM_PYTHON ?= python3
STRINGS ?= 10000000
PYTHON := $(VENV)/bin/python
INSTALL := $(PYTHON) -m pip install --quiet --disable-pip-version-check
VENV_READY := $(VENV)/.ready
# transformers needs an older `tokenizers` than the server does, so it has a venv of its own.
REFERENCE := .venv-reference
PROTOC := $(VENV)/protoc

.PHONY: help serve test lint proto client tables demo unicode conformance chat-reuse image-sizes agreement engine-memory bench loadtest soak constraints

help:
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /|/' | awk -F'|' '{printf "make %-16s%s\n", $$1, $$2}'

serve: $(VENV_READY) ## Serve MODEL (default: the demo tokenizer), with flags from ARGS
	@echo "Loading $(or $(MODEL),the demo tokenizer); the log says 'ready' once it serves."
	@exec $(VENV)/bin/tokend serve $(MODEL) $(ARGS)

test: $(VENV)/.test $(VENV)/.loadtest ## Run the tests, with pytest arguments from ARGS
	@echo "Running the tests, which takes a few minutes..."
	$(PYTHON) -m pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.lint $(VENV)/.loadtest $(PROTOC) ## Check style, types, layers, and that the generated code and tables are current
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	PYTHONPATH=$(PROTOC) $(PYTHON) scripts/generate_proto.py --check
	$(PYTHON) scripts/generate_client.py --check
	$(PYTHON) -m scripts.generate_tables --check

proto: $(PROTOC) ## Regenerate the Python code of the contract
	PYTHONPATH=$(PROTOC) $(PYTHON) scripts/generate_proto.py

client: $(VENV)/.lint ## Derive the blocking client from the asyncio one
	$(PYTHON) scripts/generate_client.py

tables: $(VENV)/.loadtest ## Rewrite the docs' tables of flags and metrics from the code
	$(PYTHON) -m scripts.generate_tables

demo: $(REFERENCE)/.ready ## Retrain the demo tokenizer
	$(REFERENCE)/bin/python scripts/train_demo.py

unicode: $(REFERENCE)/.ready ## Regenerate the kernel's Unicode tables
	$(REFERENCE)/bin/python scripts/generate_unicode.py

conformance: $(VENV)/.loadtest ## Compare with the real vLLM, which it installs unless TOKEND_VLLM_ENV names one
	$(PYTHON) -m conformance $(ARGS)
	$(if $(ARGS),,for part in replies plugin whole_vllm neighbours hf upstream; do $(PYTHON) -m conformance.$$part || exit; done)

chat-reuse: $(VENV_READY) ## Check on trl's chat templates that reuse changes no result
	$(INSTALL) --no-deps --upgrade --target $(VENV)/trl 'trl==1.20.*'
	$(PYTHON) -m conformance.chat_reuse $(VENV)/trl/trl/chat_templates $(ARGS)

image-sizes: $(VENV)/.loadtest ## Compare images' counts with transformers' processors, in vLLM's environment
	$(PYTHON) -m conformance.image_sizes $(ARGS)

agreement: $(VENV)/.test $(REFERENCE)/.ready ## Compare each backend with `tokenizers` on STRINGS awkward strings
	TOKEND_TEST_STRINGS=$(STRINGS) TOKEND_TEST_REFERENCE_PYTHON=$(abspath $(REFERENCE))/bin/python \
		$(PYTHON) -m pytest --timeout=0 tests/text/backends/agreement $(ARGS)

engine-memory: $(VENV)/.loadtest ## Check the memory that backends and requests state, on each of MODEL
	$(PYTHON) -m loadtest.engine_memory $(MODEL) $(ARGS)
	$(PYTHON) -m loadtest.request_memory $(MODEL) $(ARGS)

bench: $(VENV)/.loadtest ## Benchmark against the peers, and rewrite docs/performance.md
	$(PYTHON) -m loadtest.bench $(ARGS)

loadtest: $(VENV)/.loadtest ## Start a server and run locust against it
	$(PYTHON) -m loadtest.run $(MODEL) $(ARGS)

soak: $(VENV)/.loadtest ## Run the long form of the fault suite
	$(PYTHON) -m loadtest.faults $(ARGS)

constraints: $(VENV)/.test $(VENV)/.lint $(VENV)/.loadtest ## Pin the versions that .venv has
	$(PYTHON) -m pip freeze --exclude-editable > constraints.txt

include server/kernel/kernel.mk
test-sanitized build/kernel/_native.so: | $(VENV)/.test

$(PYTHON):
	@$(SYSTEM_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "tokend needs Python 3.11 or later; name one with: make SYSTEM_PYTHON=python3.11"; exit 1; }
	$(SYSTEM_PYTHON) -m venv $(VENV)

$(VENV_READY): pyproject.toml setup.py $(wildcard server/kernel/*.cpp server/kernel/*.h) | $(PYTHON)
	@echo "Installing tokend in $(VENV) and compiling its kernel, which takes a minute or two..."
	@$(INSTALL) -c constraints.txt -e ".[all]"
	@touch $@

# Each extra adds its packages alone, without building the kernel again.
$(VENV)/.test $(VENV)/.lint $(VENV)/.loadtest: $(VENV)/.%: $(VENV_READY)
	@echo "Installing the $* packages..."
	@$(INSTALL) -c constraints.txt $$($(PYTHON) -c \
		'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"])')
	@touch $@

$(PROTOC): | $(VENV_READY)
	$(INSTALL) --no-deps --target $@ grpcio-tools==1.71.0

$(REFERENCE)/.ready: tests/reference-requirements.txt
	$(SYSTEM_PYTHON) -m venv $(REFERENCE)
	$(REFERENCE)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@
