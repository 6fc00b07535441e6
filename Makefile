# Every target sets up what it needs, in .venv. Only Python 3.11 or newer is assumed.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet

# The extra that suits the NVIDIA driver: cuda12 or cuda13. It is empty where there is no GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/cuda\1/p')
CUDA_EXTRA := $(if $(CUDA),.venv/extra-$(CUDA))
# An interpreter that already has the packages. With it, verify-gpu installs nothing.
GPU_PYTHON ?=

.PHONY: demo serve test test-extended test-slow test-live test-gpu verify-gpu lint stubs
.PHONY: bench-training bench-embeddings bench-inference-protocol
.PHONY: bench bench-service bench-isolation bench-gpu bench-gpu-instructions

demo: .venv/installed $(CUDA_EXTRA)
	$(BIN)/python examples/demo.py $(ARGS)

serve: .venv/installed
	$(BIN)/poolserve serve

test: .venv/with-test .venv-stubs/installed
	$(PYTEST)

# The long checks that CI also runs.
test-extended: .venv/with-test .venv-stubs/installed
	$(PYTEST) -m extended

# Gigabyte tensors, fuzzing, overload, a ten-minute soak, and the container image.
test-slow: .venv/with-test .venv-perf-analyzer/installed
	$(BIN)/pytest -m slow --timeout 1800 --capture no

test-live: .venv/with-test .venv/with-peers .venv/with-embeddings .venv/with-tensorflow .venv-tosa/installed
	$(BIN)/pytest -m live --timeout 1800 --capture no

# SANITIZER may be compute-sanitizer --error-exitcode 1.
test-gpu: .venv/with-test $(CUDA_EXTRA)
	$(SANITIZER) $(BIN)/pytest -m gpu -rs

verify-gpu: $(if $(GPU_PYTHON),,.venv/with-test .venv/with-peers $(CUDA_EXTRA))
	$(or $(GPU_PYTHON),$(BIN)/python) scripts/verify_gpu.py $(ARGS)

lint: .venv/with-lint .venv/with-test .venv-stubs/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.venv-stubs/bin/python scripts/generate_stubs.py --check

stubs: .venv-stubs/installed
	.venv-stubs/bin/python scripts/generate_stubs.py

bench: .venv/with-peers
	$(BIN)/python -m benchmarks.kernels.speedup $(ARGS)

bench-training: .venv/with-peers
	$(BIN)/python -m benchmarks.kernels.training $(ARGS)

bench-embeddings: .venv/with-embeddings
	$(BIN)/python -m benchmarks.kernels.embeddings

bench-inference-protocol: .venv/installed .venv-triton/installed .venv-perf-analyzer/installed
	.venv-triton/bin/python -m benchmarks.serving.inference_protocol $(ARGS)

bench-service: .venv/with-test .venv/with-peers .venv-triton/installed
	$(BIN)/python -m benchmarks.serving.throughput --triton-python .venv-triton/bin/python $(ARGS)

bench-isolation: .venv/with-test
	$(BIN)/python -m benchmarks.serving.isolation $(ARGS)

bench-gpu: .venv/with-peers $(CUDA_EXTRA)
	$(BIN)/python -m benchmarks.gpu.kernels $(ARGS)

bench-gpu-instructions: .venv/with-test
	$(BIN)/python -m benchmarks.gpu.instructions $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade 'pip>=25.1'
	$(INSTALL) --editable .
	touch $@

.venv/with-%: .venv/installed
	$(INSTALL) --group $*
	touch $@

.venv/extra-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@

# These groups need older versions of what poolserve uses, so each has an environment of its own.
.venv-%/installed: .venv/installed
	$(PYTHON) -m venv .venv-$*
	$(BIN)/pip --python .venv-$*/bin/python install --quiet --group $*
	touch $@
