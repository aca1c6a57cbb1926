# Builds a copy of the package in which the CUDA kernels, compiled for the host, serve CPU tensors.
# The top Makefile runs this from its own folder.
HERE := tests/cuda_on_cpu
OUT := build/cuda_on_cpu
TORCH := $(shell $(PYTHON) -c 'import torch; print(torch.__path__[0])')
TOOLKIT := $(shell nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^.. TOP=//p')
OBJECTS := $(patsubst %,$(OUT)/%.o,$(wildcard csrc/kernels/cuda/*.cu csrc/kernels/cuda/*/*.cu $(HERE)/*.cpp))
# The adapter, without the CPU's backend.
OPS := $(filter-out %/cpu/backend.cpp,$(wildcard csrc/torch/ops/*.cpp csrc/torch/autograd/*.cpp csrc/torch/cpu/*.cpp))
NATIVE := $(OUT)/torchq/_native
FLAGS := -std=c++20 -O1 -fPIC -MMD -MP -ffp-contract=off -fno-strict-aliasing -Icsrc -Icsrc/torch/compat \
  -isystem $(TORCH)/include -isystem $(TOOLKIT)/include
# A fortified _longjmp refuses to jump to another stack.
FLAGS += -U_FORTIFY_SOURCE
# A GPU faults on a misaligned vector.
DEVICE_FLAGS := -x c++ -I. -include $(HERE)/device.h -fsanitize=alignment -fsanitize-undefined-trap-on-error

.PHONY: package
package: $(OUT)/ops.o $(OBJECTS)
	rm -rf $(OUT)/torchq
	cp -r torchq $(OUT)
	@echo Linking the emulated library
	@$(CXX) -shared $^ -o $(NATIVE)/*/libtorchq.so -Wl,-soname,libtorchq.so,--no-undefined \
	  -L$(NATIVE) -L$(TORCH)/lib -ltorchq_core -lc10 -ltorch_cpu

$(OUT)/ops.o: $(OPS)
	@mkdir -p $(@D)
	@echo Compiling the ops for the emulation
	@printf '#include "%s"\n' $(OPS) | $(CXX) $(FLAGS) -DNDEBUG -I. -isystem $(TORCH)/include/torch/csrc/api/include -x c++ -c - -o $@

$(OUT)/%.o: %
	@mkdir -p $(@D)
	@echo Compiling $< for the emulation
	@$(CXX) $(FLAGS) $(if $(filter %.cu,$<),$(DEVICE_FLAGS)) -c $< -o $@

-include $(OUT)/ops.d $(OBJECTS:.o=.d)
