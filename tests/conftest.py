import gc
import os

# Before torch loads. One worker's idle threads would spin on the cores that the other needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Or Inductor first compiles a probe for each instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

import pytest
import torch
from support import DEVICES, ISAS, reseed

import torchq

native = torchq._library.native


def pytest_collection_finish():
    gc.freeze()  # spares each collection a walk over the imports and the test items


def pytest_runtest_setup(item):
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")


@pytest.fixture(autouse=True)
def restore_global_state():
    isa, threads = native.current_isa(), torch.get_num_threads()
    reseed(0)
    yield
    native.use_isa(isa)
    torch.set_num_threads(threads)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=[*ISAS, *DEVICES[1:]])
def kernels(request):
    """Selects each set of kernels in turn, and gives its device."""
    if request.param not in ISAS:
        return request.param
    native.use_isa(request.param)
    return "cpu"
