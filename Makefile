PYTHON ?= python3
# Byte-compiling every module of these libraries would take longer than installing them.
INSTALL = pip install -q --no-compile
# The versions that CI tests. `make test-compat` tests the oldest that we support.
TORCH ?= torch==2.13.0
LIBRARIES = transformers==5.27.1 triton==3.7.1 sentence-transformers==6.3.0 peft==0.22.0 torchao==0.18.0 trl==1.20.0
OLDEST = torch==2.11.0 transformers==5.17.0 triton==3.6.0 'numpy<2.4'
CUDA_TORCH ?= torch==2.14.1
# Enough of FlashInfer to import it and drive its wrapper, without its CUDA toolchain.
FLASHINFER = flashinfer-python==0.7.0.post1 apache-tvm-ffi==0.1.16
FLASHINFER_NEEDS = requests ninja nvidia-ml-py
OUTSIDE = benchmarks/coverage/outside
CORE_TESTS = tests/api/test_api.py tests/api/test_serving.py tests/api/test_saving.py tests/api/test_attention_state.py tests/debug/test_reports.py \
	tests/debug/test_verify.py tests/kernels/test_triton.py tests/ops/test_ops.py tests/ops/test_backward.py \
	tests/passes/test_caches.py tests/passes/test_row_sets.py tests/runtime/test_pieces.py tests/runtime/test_lean_call.py tests/runtime/test_simulator.py \
	$(addprefix tests/models/test_,$(addsuffix .py,stock_models generate decoding hybrids training saliency))

.PHONY: coverage coverage-outside demo fuzz test lint test-compat test-cuda test-slow test-install bench bench-host gpu-check

demo: .venv/.demo
	.venv/bin/python -m examples.demo

test: .venv/.dev
	.venv/bin/python -m pytest -q -n 2 --dist worksteal

test-slow: .venv/.dev
	.venv/bin/python -m pytest -q -n 2 --dist worksteal -m slow

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

test-compat: .venv-compat/.dev
	.venv-compat/bin/python -m pytest -q -n 2 --dist worksteal $(CORE_TESTS)

# torch's CUDA build on the null GPU. MARKS='not slow' is the part that CI runs.
test-cuda: .venv-cuda/.dev
	.venv-cuda/bin/python -m tests.null_gpu -m pytest -q -m '$(MARKS)' tests/cuda

test-install: .venv/.dev
	.venv/bin/python -m tests.install_check

fuzz: .venv/.dev
	.venv/bin/python -m tests.support.rule_samples
	.venv/bin/python -m tests.fuzz --planted
	.venv/bin/python -m tests.fuzz

bench: .venv/.bench
	.venv/bin/python -m benchmarks.encoders
	.venv/bin/python -m benchmarks.encoders --model bert-base --rounds 2 --quick
	.venv/bin/python -m benchmarks.speed
	.venv/bin/python -m benchmarks.speed --model mpnet --rounds 1
	for name in padding_curve libraries speech cases generation decoding training trainers sharding balance long_windows startup deployment load_test planning; do \
		.venv/bin/python -m benchmarks.$$name || exit 1; done

bench-host: .venv-cuda/.dev
	.venv-cuda/bin/python -m tests.null_gpu -m benchmarks.gpu.host_time
	.venv-cuda/bin/python -m tests.null_gpu -m benchmarks.gpu.decode_host_time

coverage: .venv/.demo
	.venv/bin/python -m benchmarks.coverage transformers $(FAMILIES)

coverage-outside: .venv-outside/.dev
	.venv-outside/bin/python -m benchmarks.coverage outside $(MODELS)

# Installs nothing, so that it works offline: PYTHON must have torch, triton, transformers and pytest.
gpu-check:
	$(PYTHON) -m gpu_check $(PARTS)

.venv/.demo: pyproject.toml Makefile
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/$(INSTALL) $(TORCH) $(firstword $(LIBRARIES)) -e .
	touch $@

.venv/.dev: .venv/.demo
	.venv/bin/$(INSTALL) $(TORCH) $(LIBRARIES) $(FLASHINFER_NEEDS) -e '.[dev]'
	.venv/bin/$(INSTALL) --no-deps $(FLASHINFER)
	touch $@

.venv/.bench: .venv/.demo
	.venv/bin/$(INSTALL) $(TORCH) sentence-transformers torchao trl onnxruntime onnx openvino nncf ctranslate2 matplotlib
	touch $@

.venv-cuda/.dev: pyproject.toml Makefile
	test -d .venv-cuda || $(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/$(INSTALL) $(CUDA_TORCH) $(firstword $(LIBRARIES)) fla-core==0.6.2 pytest -e .
	touch $@

.venv-outside/.dev: pyproject.toml Makefile $(OUTSIDE)/packages.txt $(OUTSIDE)/bare-packages.txt
	test -d .venv-outside || $(PYTHON) -m venv .venv-outside
	.venv-outside/bin/$(INSTALL) $(CUDA_TORCH) $(firstword $(LIBRARIES)) -r $(OUTSIDE)/packages.txt -e .
	.venv-outside/bin/$(INSTALL) --no-deps -r $(OUTSIDE)/bare-packages.txt
	touch $@

.venv-compat/.dev: pyproject.toml Makefile
	test -d .venv-compat || $(PYTHON) -m venv .venv-compat
	.venv-compat/bin/$(INSTALL) $(OLDEST) $(FLASHINFER_NEEDS) -e '.[dev]'
	.venv-compat/bin/$(INSTALL) --no-deps $(FLASHINFER)
	touch $@
