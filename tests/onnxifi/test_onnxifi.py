import ctypes
import gc
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_holds

import torchq
from torchq.onnxifi import PerAxisDescriptor, PerTensorDescriptor, describe, from_descriptor

X = torch.arange(-24.0, 24).reshape(2, 6, 4) / 7
IN_BOTH_LAYOUTS = {
    "plain": X,
    "scalar": torchq.quantize(X[1, 1, 1]),
    **{name: torchq.quantize(X, 0.03, 5, name) for name in ("uint8", "int8", "uint16", "int32")},
}
PER_AXIS = {
    "channels": torchq.quantize(X, axis=-2, symmetric=False),
    "groups": torchq.quantize(X, qtype="int16", block_size=[-1, 3, -1], symmetric=False),
    "rows": torchq.quantize(X[0], block_size=-1, scale_dtype=torch.half),
}
each_case = pytest.mark.parametrize(
    ("layout", "name"),
    [("per_tensor", name) for name in IN_BOTH_LAYOUTS]
    + [("per_axis", name) for name in IN_BOTH_LAYOUTS | PER_AXIS],
)


@pytest.fixture(scope="module")
def back_end(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("c") / "consumer.so", "onnxifi_consumer.c"
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", source, "-o", library]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    return ctypes.CDLL(library)


@each_case
def test_a_c_consumer_reproduces_the_values(back_end, layout, name):
    tensor = (IN_BOTH_LAYOUTS | PER_AXIS)[name]
    descriptor, values = describe(tensor, name, layout=layout), torch.empty(tensor.shape)
    read = getattr(back_end, f"read_{layout}")
    assert read(ctypes.byref(descriptor), ctypes.c_void_p(values.data_ptr())) == 0x43DFBF69
    assert descriptor.name.decode() == name
    assert_holds(tensor, values)


@each_case
def test_a_round_trip_copies_nothing(device, layout, name):
    tensor = (IN_BOTH_LAYOUTS | PER_AXIS)[name].to(device)
    back = from_descriptor(describe(tensor, layout=layout))
    assert type(back) is type(tensor)
    assert getattr(back, "codes", back).data_ptr() == getattr(tensor, "codes", tensor).data_ptr()
    assert_holds(back, tensor + 0)


def test_a_descriptor_made_in_c(back_end):
    back_end.produce.restype = ctypes.POINTER(PerAxisDescriptor)
    assert from_descriptor(back_end.produce().contents).tolist() == [[1, 8], [2, 12]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.int64, torch.complex128])
def test_plain_dtypes_and_empty_tensors(dtype):
    for tensor in (X.to(dtype), X[:0].to(dtype)):
        assert_holds(from_descriptor(describe(tensor)), tensor)


def test_the_buffers_owner_lives_as_long_as_anything_uses_it():
    array = np.arange(4, dtype=np.int8)
    alive = weakref.ref(array)
    descriptor = describe(torchq.from_codes(torch.from_numpy(array), 0.5))
    del array
    gc.collect()
    view = from_descriptor(descriptor)[1:]
    del descriptor
    gc.collect()
    assert alive() is not None and view.tolist() == [0.5, 1, 1.5]
    del view
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("tensor", "layout", "message"),
    [
        (PER_AXIS["channels"], "per_tensor", 'axis=-2: .*layout="per_axis"'),
        (torchq.quantize(X, qtype="int4"), "per_axis", "int4: .*below 8 bits"),
        (torchq.quantize(X, block_size=2), "per_axis", r"block_size=\[2\]: .*one axis"),
        (torchq.quantize(X, block_size=[-1, 4, -1]), "per_axis", "equal groups"),
        (torchq.quantize(X, 0.1, offset=0.3), "per_axis", "offsets"),
        (torchq.quantize(X.double()), "per_tensor", "float64"),
        (torchq.quantize(X)[:, 1:], "per_tensor", "contiguous"),
        (X.mT, "per_tensor", "contiguous"),
        (X > 0, "per_tensor", "bool"),
        (X.to("meta"), "per_tensor", "meta"),
        (X, "latest", "layout must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_struct_cannot_express_is_refused_by_name(tensor, layout, message):
    with pytest.raises(ValueError, match=message):
        describe(tensor, layout=layout)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("tag", 0, "tag"),
        ("dataType", 9, "dataType"),
        ("memoryType", 2, "memoryType"),
        ("dimensions", 2**31, "dimensions"),
        ("shape", None, "no shape"),
        ("shape", (ctypes.c_uint64 * 3)(2**63, 6, 0), "impossible shape"),
        ("buffer", 0, "null"),
        ("isOffline", 1, "offline"),
        ("scales", None, "null scales"),
        ("quantizationParams", 2**40, "don't divide"),
        ("quantizationAxis", 3, "axis 3"),
    ],
)
def test_a_malformed_descriptor_is_refused(field, value, message):
    descriptor = describe(PER_AXIS["channels"], layout="per_axis")
    setattr(descriptor, field, value)
    with pytest.raises(ValueError, match=message):
        from_descriptor(descriptor)


def test_parameters_are_checked():
    descriptor = describe(IN_BOTH_LAYOUTS["int8"])
    assert isinstance(descriptor, PerTensorDescriptor)
    descriptor.bias = 300
    with pytest.raises(RuntimeError, match="zero_point"):
        from_descriptor(descriptor)
