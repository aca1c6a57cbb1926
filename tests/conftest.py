import gc
import os
import re
import sys
from importlib.util import find_spec

# Before torch loads. One worker's idle threads would spin on the cores that the other needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Or Inductor first compiles a probe for each instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

import pytest
import torch
from support import DEVICES, ISAS, is_at_least, reseed

import torchq

native = torchq._library.native
# The server needs a newer transformers than the rest does, and so than `make test-oldest` has.
collect_ignore = [] if is_at_least("transformers", "5.27") else ["serving"]
# Python 3.10's is below the floor, and these tests would take some of its wrong results as right.
if sys.version_info < (3, 11) and find_spec("transformers"):
    collect_ignore += ["cli", "integrations", "storage/formats"]
    with pytest.warns(UserWarning, match="please upgrade"):
        import torchq.transformers
# ONNX Runtime comes late to each new Python.
collect_ignore += ["onnx"] if sys.version_info >= (3, 15) and not find_spec("onnxruntime") else []


# With TORCHQ_TEST_STRICT=1, as in CI, a test may be skipped only for what can't be installed.
CANT_BE_INSTALLED = re.compile(r"GPU|CUDA|CPU|x86|aarch64|AVX|VNNI|torch|Torch|root|test-guides")
PROGRAMS = re.compile(r"qemu|valgrind|llama|clang|nvcc|g\+\+|PATH")


def needs_a_gpu(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    reasons = [mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")]
    on_cuda = any(parameters.get(name) == "cuda" for name in ("device", "kernels"))
    return on_cuda or any("GPU" in reason for reason in reasons)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in filter(needs_a_gpu, items):
        item.add_marker(pytest.mark.cuda)


def refuse_needless_skip(report):
    is_strict = os.environ.get("TORCHQ_TEST_STRICT") == "1"
    if is_strict and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if PROGRAMS.search(reason) or not CANT_BE_INSTALLED.search(reason):
            report.outcome = "failed"
            report.longrepr = f"TORCHQ_TEST_STRICT=1 refuses to skip this. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_needless_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_needless_skip((yield))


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
