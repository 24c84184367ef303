PYTHON ?= python3
# Byte-compiling every module of these libraries would take longer than installing them.
INSTALL = pip install -q --no-compile
# Each file in requirements/ pins one torch that we test. The newest is pinned nowhere, so that CI meets each release.
USUAL = requirements/torch-2.13.txt
NEWEST_PYTHON ?= 3.13
UV = .venv/bin/uv
LIBRARIES = torchao bitsandbytes optimum-quanto trl requests ninja nvidia-ml-py # the last three are for FlashInfer
PYTEST = -m pytest -q -n 2 --dist worksteal $(PYTEST_FLAGS)
PINS = pyproject.toml Makefile $(wildcard requirements/*)
# Its versions format differently.
CLANG_FORMAT ?= clang-format-14
OUTSIDE = benchmarks/coverage/outside

.PHONY: coverage coverage-outside demo fuzz lint bench bench-host gpu-check newest
.PHONY: test test-thorough test-slow test-compat test-newest test-smoke test-cuda test-install

demo: .venv/.demo
	.venv/bin/python -m examples.demo

test: .venv/.dev
	.venv/bin/python $(PYTEST)

test-thorough: .venv/.dev
	.venv/bin/python $(PYTEST) -m 'thorough and not slow'

test-slow: .venv/.dev
	.venv/bin/python $(PYTEST) -m slow

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	@if command -v $(CLANG_FORMAT) >/dev/null || [ -n "$$CI" ]; then $(CLANG_FORMAT) --dry-run -Werror ragged_compile/kernels/cpu/cpp/*; \
	else echo "$(CLANG_FORMAT) isn't installed, so the format of the C++ wasn't checked."; fi

# The quick tests on another torch of requirements/.
TORCH ?= 2.11
test-compat: .venv-$(TORCH)/.pinned
	.venv-$(TORCH)/bin/python $(PYTEST)

test-newest: newest
	.venv-newest/bin/python $(PYTEST) -m 'not slow'
	$(MAKE) test-cuda MARKS='not slow'

test-smoke: newest
	.venv-newest/bin/python $(PYTEST) -m smoke

# torch's CUDA build on the null GPU. MARKS='not slow' is the part that CI runs.
ON_EVERY_CARD = $(if $(MARKS),tests/cuda/test_cards.py,tests/cuda)
test-cuda: newest
	.venv-newest/bin/python -m tests.null_gpu -m pytest -q -m '$(MARKS)' tests/cuda
	for card in 75 86; do \
		NULL_GPU_CARD=$$card .venv-newest/bin/python -m tests.null_gpu -m pytest -q -m '$(MARKS)' $(ON_EVERY_CARD) || exit 1; done

test-install: .venv/.dev
	.venv/bin/python -m tests.install_check

fuzz: .venv/.dev
	.venv/bin/python -m tests.support.rule_samples
	.venv/bin/python -m tests.support.partial_samples
	.venv/bin/python -m tests.fuzz --planted
	.venv/bin/python -m tests.fuzz

bench: .venv/.bench
	.venv/bin/python -m benchmarks.encoders
	.venv/bin/python -m benchmarks.encoders --model bert-base --rounds 2 --quick
	.venv/bin/python -m benchmarks.speed
	.venv/bin/python -m benchmarks.speed --model mpnet --rounds 1
	for name in padding_curve callers libraries speech cases generation decoding training trainers uses sharding balance long_windows first_run wide latency startup deployment load_test planning; do \
		.venv/bin/python -m benchmarks.$$name || exit 1; done

bench-host: newest
	.venv-newest/bin/python -m tests.null_gpu -m benchmarks.gpu.host_time
	.venv-newest/bin/python -m tests.null_gpu -m benchmarks.gpu.decode_host_time

coverage: .venv/.demo
	.venv/bin/python -m benchmarks.coverage transformers $(FAMILIES)

coverage-outside: .venv-outside/.dev
	.venv-outside/bin/python -m benchmarks.coverage outside $(MODELS)

# Installs nothing, so that it works offline: PYTHON must have torch, triton, transformers and pytest.
gpu-check:
	$(PYTHON) -m gpu_check $(PARTS)

.venv/.demo: $(PINS)
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/$(INSTALL) -c $(USUAL) -e '.[transformers]'
	touch $@

.venv/.dev: .venv/.demo
	.venv/bin/$(INSTALL) -c $(USUAL) $(LIBRARIES) -e '.[dev]'
	.venv/bin/$(INSTALL) --no-deps -r requirements/flashinfer.txt
	touch $@

.venv/.bench: .venv/.demo
	.venv/bin/$(INSTALL) -c $(USUAL) sentence-transformers torchao trl onnxruntime onnx openvino nncf ctranslate2 gguf matplotlib \
		peft bitsandbytes lm-eval pytorch-crf
	touch $@

# The other environments hold CUDA builds of several gigabytes, which uv downloads once and links into each.
newest: .venv/.dev
	test -d .venv-newest || $(UV) venv -q --python $(NEWEST_PYTHON) .venv-newest
	$(UV) pip install -q -p .venv-newest --upgrade $(LIBRARIES) fla-core -e '.[dev]'
	$(UV) pip install -q -p .venv-newest --upgrade --no-deps flashinfer-python apache-tvm-ffi

.venv-%/.pinned: .venv/.dev
	test -d .venv-$* || $(UV) venv -q --python .venv/bin/python .venv-$*
	$(UV) pip install -q -p .venv-$* -c requirements/torch-$*.txt requests ninja nvidia-ml-py -e '.[dev]'
	$(UV) pip install -q -p .venv-$* --no-deps -r requirements/flashinfer.txt
	touch $@

.venv-outside/.dev: .venv/.dev $(OUTSIDE)/packages.txt $(OUTSIDE)/bare-packages.txt
	test -d .venv-outside || $(PYTHON) -m venv .venv-outside
	.venv-outside/bin/$(INSTALL) -c requirements/torch-2.14.txt -r $(OUTSIDE)/packages.txt -e '.[transformers]'
	.venv-outside/bin/$(INSTALL) --no-deps -r $(OUTSIDE)/bare-packages.txt
	touch $@
