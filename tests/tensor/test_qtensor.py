"""Making a QTensor, reading it, and what it refuses."""

import math

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from support import SEEDS, assert_holds, assert_same_bits, ops, random_case

import torchq
from torchq import QTensor


@pytest.mark.parametrize("seed", SEEDS)
def test_codes_values_and_gradients_are_those_of_the_ops(device, seed):
    case = random_case(seed, specials=False, largest=5000)
    operands = case.on(device)
    leaves = [t.requires_grad_() for t in operands if t is not None and t.is_floating_point()]
    qt = torchq.quantize(*operands, case.qtype, **case.blocks)
    fake = ops.fake_quantize(*operands, case.qtype, **case.blocks)
    assert_same_bits(qt.int_repr(), reference.quantize(*case.operands, **case.blocks))
    assert_holds(qt, fake)
    assert qt.stride() == qt.dequantize().stride()
    grad = torch.randn_like(fake)
    for pair in zip(*(torch.autograd.grad(t * 1, leaves, grad) for t in (qt, fake)), strict=True):
        assert_same_bits(*pair)
    again = qt.quantizer.quantize(operands[0])
    assert_same_bits(again.int_repr(), qt.int_repr())


def test_chosen_scales_pass_the_gradient_to_x_alone(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    qt = torchq.quantize(x, qtype="uint4", axis=0)
    assert_holds(qt, torchq.fake_quantize(x, qtype="uint4", axis=0))
    assert not qt.scale.requires_grad
    torchq.dequantize(qt).sum().backward()
    assert (x.grad == 1).all()


def test_an_offset_is_kept_and_trained(device):
    x = torch.tensor([-5.0, 0.3, 1.0], device=device)
    offset = torch.tensor(0.1, device=device, requires_grad=True)
    qt = torchq.quantize(x, 0.5, qtype="uint2", offset=offset)
    assert qt.int_repr().tolist() == [0, 0, 2]
    assert qt.tolist() == pytest.approx([0.1, 0.1, 1.1])
    assert_holds(qt, torchq.fake_quantize(x, 0.5, qtype="uint2", offset=offset))
    assert torch.autograd.grad(qt.sum(), offset)[0] == 1


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({"qtype": "int8", "axis": 0}, 8 + 32 / 256),
        ({"qtype": "int3", "block_size": 32}, 4),
        ({"qtype": "uint4", "block_size": 32}, 5 + 8 / 4096),
        ({"qtype": "uint4", "block_size": 32, "symmetric": False}, 5.25),
        ({"qtype": "int4", "block_size": 32, "scale_dtype": torch.float16}, 4.5),
    ],
)
def test_nbytes_counts_packed_codes_and_parameters(options, bits):
    assert torchq.quantize(torch.randn(16, 256), **options).nbytes * 8 / 4096 == bits


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("symmetric", [True, False])
def test_16_bit_scales_still_cover_their_blocks(device, scale_dtype, symmetric):
    x = torch.randn(9, 64, device=device) * 10.0 ** torch.arange(-6, 3, device=device)[:, None]
    qt = torchq.quantize(x, qtype="int16", axis=0, symmetric=symmetric, scale_dtype=scale_dtype)
    assert qt.scale.dtype == qt.quantizer.quantize(x).scale.dtype == scale_dtype
    assert ((qt - x).abs() <= qt.scale.float()[:, None] * 0.51).all()


def test_later_changes_to_the_arguments_do_not_reach_it():
    x, scale, zero_point = torch.ones(2, 3), torch.tensor([0.5, 0.25]), torch.tensor([1, 2]).char()
    qt = torchq.quantize(x, scale, zero_point, axis=0)
    for argument in (x, scale, zero_point, qt.int_repr(), qt.quantizer.scale):
        argument.zero_()
    assert (qt == 1).all()


@pytest.mark.parametrize("source", [{}, {"axis": 0}, {"block_size": 4, "qtype": "int4"}], ids=str)
@pytest.mark.parametrize("target", [{}, {"axis": 0}, {"axis": 1, "qtype": "uint3"}], ids=str)
def test_quantizing_a_qtensor_requantizes_its_values(device, source, target):
    qt = torchq.quantize(torch.randn(8, 8, device=device), **source)
    scale = torch.rand(8 if target else (), device=device) / 9 + 0.01
    for given in ((scale, 1), ()):
        actual, expected = (torchq.quantize(t, *given, **target) for t in (qt, qt.dequantize()))
        assert_holds(actual, expected.dequantize())


def test_requantizing_accumulators_takes_the_native_op():
    sums = torchq.from_codes(torch.tensor([1000, -(10**9)], dtype=torch.int32), 0.01)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = torchq.quantize(sums, 0.5, 10, "uint8")
    assert "torchq::_requantize" in {event.name for event in profile.events()}
    assert result.int_repr().tolist() == [30, 0]


def test_accessors():
    x = torch.randn(2, 3)
    whole = torchq.quantize_linear(x, 0.5, 7)
    assert (whole.qtype, whole.qscheme()) == ("uint8", torch.per_tensor_affine)
    assert (whole.q_scale(), torch.q_zero_point(whole), whole.offset) == (0.5, 7, None)
    rows = torchq.quantize(x, torch.tensor([1.0, 2, 3]), 4, torch.int8, axis=-1)
    assert (rows.qscheme(), rows.q_per_channel_axis()) == (torch.per_channel_affine, 1)
    assert_same_bits(rows.q_per_channel_scales(), torch.tensor([1.0, 2, 3]).double())
    assert_same_bits(rows.q_per_channel_zero_points(), torch.tensor([4, 4, 4]))
    for wrong in (rows.q_scale, whole.q_per_channel_axis, torchq.quantize(x, block_size=2).qscheme):
        with pytest.raises(RuntimeError, match="needs a tensor quantized per"):
            wrong()


def test_printing_shows_values_and_scheme():
    qt = torchq.quantize(torch.eye(2), qtype="int4", block_size=2).requires_grad_()
    assert repr(qt).splitlines() == [
        "QTensor([[1., 0.],",
        "         [0., 1.]],",
        "        qtype=int4, block_size=[2], requires_grad=True)",
    ]
    assert f"{qt[0, 0]:.2f}" == "1.00"
    assert "size=(2, 2)" in repr(qt.detach().to("meta"))


def test_values_codes_and_parameters_travel_by_numpy_and_dlpack():
    qt = torchq.quantize(torch.randn(3, 5), symmetric=False, axis=0)
    for values in (qt.numpy(), np.asarray(qt), np.from_dlpack(qt), qt.tolist()):
        assert_holds(qt, torch.tensor(values))
    # Before NumPy 2.1, an array from DLPack is read-only, and can't go back that way.
    to_numpy = np.from_dlpack if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else np.asarray
    arrays = [to_numpy(part) for part in (qt.codes, qt.scale, qt.zero_point)]
    back = torchq.from_codes(*map(torch.from_dlpack, arrays), axis=0)
    assert_holds(back, qt.dequantize())
    assert back.codes.data_ptr() == qt.codes.data_ptr()


def test_codes_are_packed_along_the_last_dimension_even_after_a_transpose():
    qt = torchq.quantize(torch.randn(5, 7), qtype="int3").t()
    assert_same_bits(qt.codes, reference.pack(qt.int_repr(), "int3"))


def test_layers_take_it_as_a_weight(device):
    qt = torchq.quantize(torch.randn(9, 8, device=device), qtype="int4", block_size=4)
    x, tokens = torch.randn(2, 8, device=device), torch.tensor([[8, 0], [3, 3]], device=device)
    torch.testing.assert_close(F.linear(x, qt), F.linear(x, qt.dequantize()))
    assert_holds(F.embedding(tokens, qt).add_(0), qt.dequantize()[tokens])


WRITES = [
    lambda t: t.__setitem__(0, 1.0),
    lambda t: t.add_(1),
    lambda t: t.__imul__(2),
    lambda t: t[0].zero_(),
    lambda t: t.data.fill_(1),
    lambda t: t.t_(),
    lambda t: t.resize_(9),
    lambda t: t[:1].copy_(t[1:]),
    lambda t: t.t().copy_(torch.ones(2, 2)),
    lambda t: torch.add(t, 1, out=t),
    lambda t: torch._foreach_add_([t], 1),
    lambda t: F.relu(t, inplace=True),
    lambda t: torch.nn.init.normal_(t),
    lambda t: setattr(t, "data", torch.ones(2, 2)),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_raise_and_change_nothing(write, mode):
    qt = torchq.quantize(torch.eye(2), 0.5)
    with mode(), pytest.raises(RuntimeError, match="read-only"):
        write(qt)
    assert_holds(qt, torch.eye(2))


def test_copy_takes_the_sources_scheme_and_reaches_detached_aliases(device):
    target = torchq.quantize(torch.randn(4, 6, device=device).bfloat16())
    alias = target.detach()
    source = torchq.quantize(torch.randn(4, 6) * 99, qtype="int4", axis=1)
    target.data.copy_(source)
    assert (alias.qtype, alias.codes.device.type) == ("int4", device)
    assert_holds(alias.cpu(), source.bfloat16().dequantize())
    assert target.codes.data_ptr() != source.codes.data_ptr()
    with pytest.raises(RuntimeError, match="size"):
        target.copy_(source[:3])


def test_copy_keeps_the_memory_unless_a_view_depends_on_it():
    first, second, third = (torchq.quantize(torch.randn(4, 8), block_size=[2, 8]) for _ in range(3))
    address = first.codes.data_ptr()
    first.copy_(second)
    assert first.codes.data_ptr() == address
    view = first[1:]
    first.copy_(third)
    assert_holds(first, third.dequantize())
    assert_holds(view, second.dequantize()[1:])


def test_copy_quantizes_plain_values_with_its_own_parameters():
    qt = torchq.quantize(torch.zeros(2, 2), 0.5, qtype="int4")
    assert qt.copy_(torch.tensor([0.7, 3.6])).tolist() == [[0.5, 3.5]] * 2
    with pytest.raises(ValueError, match="would clip"):
        qt.copy_(torch.tensor([1.0, 99]))
    assert qt.tolist() == [[0.5, 3.5]] * 2


def test_torch_func_is_refused_and_not_silently_wrong():
    with pytest.raises(RuntimeError, match="fake_quantize"):
        torch.func.jvp(lambda x: torchq.quantize(x) + 0, (torch.ones(2),), (torch.ones(2),))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torchq.quantize([1.0]), "x must be a tensor"),
        (lambda: torchq.quantize(torch.ones(2), qtype="int9"), "unknown qtype"),
        (lambda: torchq.quantize(torch.ones(2), zero_point=1), "needs a scale"),
        (lambda: torchq.quantize(torch.ones(2), 1.0, 1, offset=0.5), "not both"),
        (lambda: torchq.quantize(torch.ones(2), 0.0), "positive and finite"),
        (lambda: torchq.quantize(torch.ones(2), 1e9, scale_dtype=torch.half), "finite"),
        (lambda: torchq.quantize(torch.ones(2), scale_dtype=torch.int8), "scale_dtype"),
        (lambda: torchq.dequantize(torch.ones(2)), "takes a QTensor"),
        (lambda: torchq.from_codes(torch.ones(2), 1.0, qtype="int8"), "codes are torch.int8"),
        (lambda: torchq.from_codes(torch.tensor([8]).char(), 1.0, qtype="int4"), "-8 to 7"),
        (lambda: torchq.from_codes(torch.ones(2).char(), -1.0), "positive"),
        (lambda: torchq.from_codes(torch.ones(2).char(), 1.0, 300), "zero_point"),
        (lambda: torchq.from_codes(torch.ones(2).char(), torch.ones(3), axis=0), "shape"),
        (lambda: torchq.from_codes(torch.ones(2).char(), 1.0, offset=math.inf), "offset"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


def test_a_nan_spoils_only_its_own_block(device):
    x = torch.tensor([[1, math.nan], [2, -2]], device=device)
    qt = torchq.quantize(x, axis=0)
    assert isinstance(qt.relu(), QTensor)
    assert_holds(qt.relu(), x.new_tensor([[math.nan, math.nan], [2, 0]]))


@pytest.mark.parametrize("qtype", ["uint2", "uint4", "int8"])
@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16])
def test_a_rounded_asymmetric_scale_keeps_the_largest_values_finite(qtype, scale_dtype):
    ends = torch.stack([-torch.ones(101), torch.linspace(0, 1, 101)], dim=1)
    x = (torch.cat([ends, -ends]) * torch.finfo(torch.float16).max).half()
    qt = torchq.quantize(x, qtype=qtype, axis=0, symmetric=False, scale_dtype=scale_dtype)
    error = (qt.dequantize().double() - x.double()).abs()
    assert (error <= 3 * qt.scale.double()[:, None]).all()
