PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INSTALLED := .venv/.installed
VLLM_CPU := .venv-engine-vllm-cpu
SGLANG_CPU := .venv-engine-sglang-cpu

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
GPU_PYTHON ?= 3.12
WORKERS ?= 2
CONFORMANCE_WORKERS ?= $(WORKERS)
# Each worker gets one thread, because tiny models gain nothing from more. Bytecode is always cached,
# because the tests start many processes. Add FULL_MATRIX=1 to any test target to run every
# combination of architecture, format and layout instead of a covering sample.
PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --dist loadfile

.PHONY: help install run ui test test-slow test-all test-gpu gpu-bundle lint constraints bench peers coverage coverage-vllm coverage-sglang conformance vllm-table engine-vllm-cpu engine-sglang-cpu

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / {printf "%-18s %s\n", $$1, $$2}' Makefile

install: $(INSTALLED) ## Create .venv and install the pinned dependencies

# torch goes first, so that no other package's range chooses its build.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[dev,celery,k8s,tasks]'
	touch $@

run: install ## Quantize the demo model to FP8, prove it and publish it
	$(BIN)/quant-pipeline run $(MODEL) --format fp8_dynamic --method gptq --samples 8 --length 256 $(ARGS)

ui: install ## Open the Dagster UI
	$(BIN)/quant-pipeline ui $(ARGS)

test: install ## Run the fast tests
	$(PYTEST) -n $(WORKERS) -m 'not slow and not gpu' $(ARGS)

test-slow: install peers .venv-triton/.installed ## Run the browser, server and every-architecture tests
	$(PYTEST) -n $(WORKERS) -m 'slow and not gpu' --ignore tests/conformance $(ARGS)

test-all: test test-slow ## Run both

test-gpu: install ## Run the CUDA path and the real engines, and say what was skipped
	$(BIN)/pytest -m gpu -rs $(ARGS)

gpu-bundle: install ## Write one file that tests the pipeline on a GPU machine with no network
	$(BIN)/python -m benchmarks.bundle build/gpu-bundle.pyz --python $(GPU_PYTHON)

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy -p quant_pipeline
	$(BIN)/lint-imports

bench: install ## Compare with llm-compressor and AutoRound
	$(BIN)/python -m benchmarks $(ARGS)

# llm-compressor and AutoRound pin other versions of our libraries.
peers: .venv-peers/requirements.txt
.venv-peers/requirements.txt: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	cp $< $@

# Apart from .venv, where its presence would change what torch and ModelOpt import.
.venv-triton/.installed: | install
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target .venv-triton triton==3.7.1
	touch $@

coverage: coverage-vllm coverage-sglang ## Try every model type for vLLM and SGLang, and write the tables
coverage-vllm: install
	$(BIN)/python -m tests.preflight.rehearsal.coverage $(ARGS)
coverage-sglang: $(SGLANG_CPU)/.installed
	$(BIN)/python -m tests.preflight.rehearsal.sglang_coverage $(ARGS)

conformance: $(VLLM_CPU)/.installed $(SGLANG_CPU)/.installed peers ## Have vLLM and SGLang load and serve exports and planted faults, on the CPU
	$(PYTEST) -n $(CONFORMANCE_WORKERS) tests/conformance $(ARGS)

vllm-table: engine-vllm-cpu ## Write the table of architectures from vLLM's model classes
	$(VLLM_CPU)/bin/python -m tests.conformance.vllm_table quant_pipeline/engines/vllm_classes.json

engine-vllm-cpu: $(VLLM_CPU)/.installed ## Install a vLLM that serves on the CPU
	@echo "export QUANT_PIPELINE_ENGINE_VLLM=$(CURDIR)/$(VLLM_CPU)"

engine-sglang-cpu: $(SGLANG_CPU)/.installed ## Install an SGLang that runs on the CPU
	@echo "export QUANT_PIPELINE_ENGINE_SGLANG=$(CURDIR)/$(SGLANG_CPU)"

.venv-engine-%-cpu/.installed: quant_pipeline/serving/%_cpu/requirements.txt quant_pipeline/serving/cpu_engines.py | install
	$(BIN)/quant-pipeline engine install $*-cpu --into $(@D) >/dev/null
	touch $@

engine-%: deploy/engines/%.txt ## Install trtllm, vllm or sglang in an environment of its own
	$(PYTHON) -m venv .venv-engine-$*
	.venv-engine-$*/bin/python -m pip install --quiet --upgrade 'pip>=25.1'
	.venv-engine-$*/bin/python -m pip install --requirement $< $(if $(filter trtllm,$*),--group tensorrt_llm)
	@echo "export QUANT_PIPELINE_ENGINE_$$(echo $* | tr a-z A-Z)=$(CURDIR)/.venv-engine-$*"

# Build suffixes (+cpu) and CUDA's libraries are left out, so that the pins suit every machine.
constraints: ## Pin constraints.txt to the versions in .venv
	{ echo '# The versions that the tests pass with. Written by `make constraints`.'; \
	  $(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip \
	  | sed 's/+.*//' | grep -Eiv '^(cuda-|triton|nvidia-(cu|nccl|nv))'; } > constraints.txt
