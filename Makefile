# Every target but `gpu` sets itself up in .venv. To use an environment that already has the packages
# of requirements-dev.txt, name its interpreter: make test PYTHON=python
PYTHON ?= .venv/bin/python
ifeq ($(PYTHON),.venv/bin/python)
SETUP := .venv/installed
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# pip compiles nothing to bytecode, so Python should keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE
endif

# What a new environment is made from, as in: make test-newest BASE_PYTHON=python3.15
BASE_PYTHON ?= python3
WORKERS ?= 2
CLANG ?= clang++
CLANG_CHECK := -std=c++20 -fsyntax-only -Wall -Wextra -Werror -Icsrc
TORCH_HEADERS = $(shell $(PYTHON) -c 'import torch; print(torch.__path__[0])')/include
PYTHON_HEADERS = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
KERNEL_TOPICS := values shapes properties offsets range requantize levels block_formats stochastic linear rotated k_quants
KERNEL_TESTS := $(KERNEL_TOPICS:%=tests/ops/test_%.py) -m "not huge"
WHEEL_VENV := build/wheel-venv
WHEEL_TESTS ?= tests/ops/test_values.py tests/ops/test_gradients.py tests/ops/test_linear.py tests/ops/test_rotated.py \
  tests/runtime/test_fuse.py tests/releases -m "not huge"
NATIVE_LAYERS := recurrent experts embedding_bag other_convolutions
NATIVE := $(shell find $(wildcard csrc tests examples benchmarks) -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
CUDA := csrc/kernels/cuda
CUDA_HEADERS := $(wildcard csrc/core/*.h $(CUDA)/*h $(CUDA)/*/*h)
CUDA_SOURCES := $(patsubst $(CUDA)/%.cu,%,$(wildcard $(CUDA)/*/*.cu $(CUDA)/*.cu))
CUDA_OBJECTS := $(CUDA_SOURCES:%=build/nvcc/%.o)
ARCHITECTURES ?= sm_80 sm_89 sm_90 sm_120
INSPECTED ?= $(CUDA_SOURCES)
CUBINS := $(foreach architecture,$(ARCHITECTURES),$(INSPECTED:%=build/cubins/$(architecture)/%.cubin))

.PHONY: build wheel test test-wheel lint format docs bench demo sanitize gpu test-guides test-oldest test-newest test-clang \
  check-clang check-macos compile-cuda cuda-objects cuda-on-cpu inspect-cuda

.venv/installed: requirements-dev.txt
	$(BASE_PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

build: $(SETUP)
	TORCHQ_WERROR=1 $(PYTHON) setup.py --quiet build_ext --inplace

# By default it has every supported release of torch, and this Python.
wheel: $(SETUP)
	$(PYTHON) -m build_support.make_wheel $(TORCHES:%=--torch %) $(PYTHONS:%=--python %)

# Installs dist/'s wheel beside each release, in a new environment whose PATH has no compiler.
test-wheel: TORCHES ?= 2.11.0 2.14.1 2.16.0
test-wheel: $(SETUP)
	set -e; for release in $(TORCHES); do \
	  $(PYTHON) -m venv --clear $(WHEEL_VENV); \
	  $(WHEEL_VENV)/bin/pip install --quiet --no-compile torch==$$release "$$(ls -t dist/*.whl | head -1)" \
	    pytest pytest-xdist transformers peft diffusers onnxscript; \
	  PATH=$(CURDIR)/$(WHEEL_VENV)/bin PYTHONPATH= $(WHEEL_VENV)/bin/pytest -q -n $(WORKERS) $(WHEEL_TESTS); \
	done

test: build
	$(PYTHON) -m pytest -q -n $(WORKERS) --dist loadgroup

test-guides: build
	TORCHQ_TEST_GUIDES=1 $(PYTHON) -m pytest -q tests/test_docs.py -k programs

# Each works on a copy of the sources, with an environment of its own. The oldest
# versions are the floors that the package itself declares.
test-oldest: PINS = grep -ohE '"[a-z]+>=[0-9.]+"' pyproject.toml | \
  sed -E 's/"(.*)>=(.*)"/\1==\2.*/' | sort -u
test-newest: PINS = true
test-oldest test-newest:
	mkdir -p build/$@
	git ls-files --cached --others --exclude-standard | tar -c --ignore-failed-read -T - | tar -xC build/$@
	{ sed -E 's/^([^;=>]*)[=>][^;]*/\1/' requirements-dev.txt; $(PINS); } > build/$@/requirements-dev.txt
	$(MAKE) -C build/$@ test PYTHON=.venv/bin/python

docs: $(SETUP)
	$(PYTHON) build_support/stage_docs.py
	$(PYTHON) -m zensical build --clean --strict

# Building is part of it: the compiler's warnings are errors.
lint: build
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	clang-format --dry-run -Werror $(NATIVE)

format: $(SETUP)
	$(PYTHON) -m ruff format .
	$(PYTHON) -m ruff check --fix .
	clang-format -i $(NATIVE)

bench: build
	$(PYTHON) -m benchmarks.ops.cpu --chart docs/cpu.svg
	$(PYTHON) -m benchmarks.nn.linear
	$(PYTHON) -m benchmarks.training.speed

demo: build
	$(PYTHON) -m examples.digits

# The sanitized library goes to a copy of the package, so that the usual one stays as it is.
sanitize: $(SETUP)
	TORCHQ_SANITIZE=1 TORCHQ_CUDA=0 $(PYTHON) setup.py --quiet build --build-lib build/sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 $(PYTHON) -m pytest -q -n $(WORKERS) --capture=sys \
	  -o pythonpath="build/sanitized tests" $(KERNEL_TESTS) tests/ops/test_convolution.py tests/runtime tests/graph \
	  tests/rounding tests/integrations/decoder $(NATIVE_LAYERS:%=tests/nn/test_%.py)

# This leaves clang's library in place, until the next `make build` links the usual one again.
test-clang:
	$(MAKE) test CC=$(subst clang++,clang,$(CLANG)) CXX=$(CLANG)

# Parses every source with clang's warnings as errors, in a fraction of the time of a build. Only
# compiling checks inline assembly, so the smallest file that has some is compiled.
check-clang: $(SETUP)
	$(CLANG) -std=c++20 -O1 -Icsrc -c csrc/kernels/cpu/matmul/avxvnni.cpp -o /dev/null
	$(CLANG) $(CLANG_CHECK) $(wildcard csrc/kernels/*.cpp csrc/kernels/cpu/*.cpp csrc/kernels/cpu/*/*.cpp csrc/platform/*.cpp csrc/engine/*.cpp csrc/generation/*.cpp)
	printf '#include "%s"\n' $(filter-out %/cuda/backend.cpp,$(wildcard csrc/torch/*/*.cpp)) | \
	  $(CLANG) $(CLANG_CHECK) -DTORCHQ_HAS_CUDA=false -I. -isystem csrc/torch/compat -isystem $(TORCH_HEADERS) \
	  -isystem $(TORCH_HEADERS)/torch/csrc/api/include -isystem $(PYTHON_HEADERS) -x c++ -

# Cross-compiles the torch-free library, which nothing here can run.
check-macos: $(SETUP)
	TORCHQ_WERROR=1 $(PYTHON) -m build_support.cross_compile_macos

# This installs nothing, so without .venv it takes the packages of the Python on the PATH.
gpu:
	$(if $(SETUP),$(or $(wildcard $(PYTHON)),python3),$(PYTHON)) build_support/gpu_check.py $(STEPS) $(LOG:%=--log %)

# Parameters on a GPU are not checked, so the tests of those checks are left out.
cuda-on-cpu: build
	$(MAKE) -j$(WORKERS) -f tests/cuda_on_cpu/Makefile PYTHON=$(PYTHON)
	$(PYTHON) -m pytest -q -n $(WORKERS) -o pythonpath="build/cuda_on_cpu tests" $(KERNEL_TESTS) \
	  tests/ops/test_gradients.py tests/rounding/test_rounding.py -k "not (avx or bad or raise or compilers)"

# Needs nvcc, but neither a GPU nor a CUDA build of torch.
compile-cuda: cuda-objects $(SETUP)
	printf '#include "%s"\n' $(wildcard csrc/torch/ops/*.cpp csrc/torch/autograd/*.cpp csrc/torch/cpu/*.cpp) \
	  csrc/torch/cuda/backend.cpp > build/nvcc/ops.cpp
	nvcc -std=c++20 -Xcompiler=-fsyntax-only,-Wall,-Wextra,-Werror -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE -I. -Icsrc \
	  -isystem csrc/torch/compat -isystem $(TORCH_HEADERS) -isystem $(TORCH_HEADERS)/torch/csrc/api/include \
	  -c build/nvcc/ops.cpp -o /dev/null

cuda-objects: $(CUDA_OBJECTS)

# Each of the two architectures compiles code that the other leaves out.
build/nvcc/%.o: $(CUDA)/%.cu $(CUDA_HEADERS)
	@mkdir -p $(@D)
	@echo Compiling $<
	@nvcc -std=c++17 -gencode arch=compute_75,code=compute_75 -gencode arch=compute_90,code=sm_90 \
	  --fmad=false --expt-relaxed-constexpr -Werror all-warnings -Icsrc -c $< -o $@

inspect-cuda: $(CUBINS) $(SETUP)
	$(PYTHON) -m benchmarks.ops.machine_code $(CUBINS)

# These are optimized as a real build's are, whatever NVCC_APPEND_FLAGS says.
define cubins_for
build/cubins/$(1)/%.cubin: $(CUDA)/%.cu $$(CUDA_HEADERS)
	@mkdir -p $$(@D)
	@echo Compiling $$< for $(1)
	@NVCC_APPEND_FLAGS= nvcc -std=c++20 -O3 -arch=$(1) --fmad=false --expt-relaxed-constexpr -Icsrc -cubin $$< -o $$@
endef
$(foreach architecture,$(ARCHITECTURES),$(eval $(call cubins_for,$(architecture))))
