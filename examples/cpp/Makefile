# Builds run_model against the torch and torchq that PYTHON imports.
PYTHON ?= python
OUTPUT ?= run_model
TORCH := $(shell $(PYTHON) -c 'import torch; print(torch.__path__[0])')
TORCHQ := $(shell $(PYTHON) -c 'import torchq; print(torchq.library_path().parent)')

# The program names no symbol of libtorchq, which registers its ops as it loads: hence --no-as-needed.
$(OUTPUT): main.cpp
	$(CXX) -std=c++20 -isystem '$(TORCH)/include' $< -o '$@' \
	  -L'$(TORCH)/lib' -L'$(TORCHQ)' -Wl,--disable-new-dtags,-rpath,'$(TORCH)/lib:$(TORCHQ)' \
	  -Wl,--no-as-needed -ltorchq -ltorch -ltorch_cpu -lc10
