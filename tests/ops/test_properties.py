"""Every kernel against the reference, over random shapes, strides, types and blocks."""

import pytest
import reference
import torch
from support import ISAS, SEEDS, assert_same_bits, ops, random_case

import torchq

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def test_quantize_and_fake_quantize(kernels, seed):
    case = random_case(seed)
    arguments = (*case.on(kernels), case.qtype)
    assert_same_bits(
        ops.quantize(*arguments, **case.blocks), reference.quantize(*case.operands, **case.blocks)
    )
    assert_same_bits(
        ops.fake_quantize(*arguments, **case.blocks),
        reference.fake_quantize(*case.operands, **case.blocks),
    )
    bits = reference.bits_of(case.qtype)
    dtype = case.rng.choice({32: [torch.float64], 16: [torch.float32]}.get(bits, reference.FLOATS))
    assert_same_bits(
        ops.quantize(*arguments, **case.blocks, dtype=dtype),
        reference.floating_codes(*case.operands, **case.blocks).to(dtype),
    )


def test_dequantize_gives_the_same_values_from_either_form(kernels, seed):
    case = random_case(1000 + seed)
    codes = reference.quantize(*case.operands, **case.blocks)
    dtype = case.rng.choice([None, *reference.FLOATS])
    expected = reference.dequantize(codes, *case.operands[1:], dtype, **case.blocks)
    forms = [codes, codes.double()] + [codes.float()] * (case.qtype != "int32")
    for form in forms:
        operands = case.on(kernels, form, case.scale, case.zero_point)
        assert_same_bits(
            ops.dequantize(*operands, case.qtype, **case.blocks, dtype=dtype), expected
        )


def test_packed_ops(kernels, seed):
    case = random_case(2000 + seed, reference.PACKED_QTYPES)
    x, *parameters = case.on(kernels)
    codes = reference.quantize(*case.operands, **case.blocks)
    packed = ops._quantize_packed(x, *parameters, *case.leaf_scheme, False, None, True)
    assert_same_bits(packed, reference.pack(codes, case.qtype))
    assert_same_bits(ops._pack(*case.on(kernels, codes), case.qtype), packed)
    (packed,) = case.on(kernels, packed)
    assert_same_bits(ops._unpack(packed, case.qtype, x.shape), codes)
    assert_same_bits(
        ops._dequantize_packed(
            packed, *parameters, *case.leaf_scheme, False, None, x.shape, x.dtype
        ),
        reference.dequantize(codes, *case.operands[1:], x.dtype, **case.blocks),
    )


def test_chosen_parameters_and_dynamic_codes(kernels, seed):
    case = random_case(3000 + seed, specials=False)
    symmetric = seed % 2 == 0
    (x,) = case.on(kernels, case.x)
    parameters = reference.choose_qparams(case.x, case.qtype, symmetric, **case.blocks)
    codes = reference.quantize(case.x, *parameters, case.qtype, **case.blocks)
    actual = [
        *ops.choose_qparams(x, case.qtype, symmetric=symmetric, **case.blocks),
        *ops.quantize_dynamic(x, case.qtype, symmetric=symmetric, **case.blocks),
    ]
    expected = [*parameters, codes, *parameters]
    if case.qtype in reference.PACKED_QTYPES:
        actual += ops._quantize_dynamic(x, *case.leaf_scheme, symmetric, True)
        expected += [reference.pack(codes, case.qtype), *parameters]
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


def backward_case(seed):
    case = random_case(4000 + seed, specials=False)
    op = ("quantize", "dequantize", "fake_quantize")[seed % 3]
    if op == "dequantize":
        codes = reference.quantize(*case.operands, **case.blocks)
        wide = torch.float64 if case.qtype == "int32" else torch.float32
        case.x = case.rng.choice([codes, codes.to(wide)])
    elif op == "quantize" and case.x.dtype == torch.float16:
        case.x = case.x.bfloat16()  # 1 / scale would overflow float16
    if case.scale.dtype == torch.float16:
        case.scale = case.scale.float()  # and so would the sums
    return op, case


def differentiate(op, case, device, create_graph=False):
    operands = case.on(device)
    leaves = [t.requires_grad_() for t in operands if t is not None and t.is_floating_point()]
    result = getattr(ops, op)(*operands, case.qtype, **case.blocks)
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result.dtype)
    found = iter(
        torch.autograd.grad(result, leaves, case.on(device, grad), create_graph=create_graph)
    )
    return grad, [next(found) if t is not None and t.requires_grad else None for t in operands]


def check_gradients(seed, device, create_graph):
    op, case = backward_case(seed)
    grad, (for_input, *for_parameters) = differentiate(op, case, device, create_graph)
    expected, *sums = reference.gradients(op, grad, *case.operands, **case.blocks)
    values = (grad.dtype, case.scale.dtype) if op == "dequantize" else (case.x.dtype,)
    arithmetic = torch.finfo(reference.precision(*values)).eps
    if for_input is not None:
        rtol = max(torch.finfo(for_input.dtype).eps, arithmetic) * 2
        torch.testing.assert_close(for_input.cpu().double(), expected, rtol=rtol, atol=0)
    for actual, (total, magnitude) in zip(for_parameters, sums, strict=True):
        if actual is not None:
            bound = 64 * arithmetic * magnitude + torch.finfo(actual.dtype).eps * total.abs()
            assert ((actual.cpu().double() - total).abs() <= bound).all()


def test_fused_gradients(kernels, seed):
    check_gradients(seed, kernels, create_graph=False)


def test_differentiable_gradients(device, seed):
    check_gradients(seed, device, create_graph=True)


def test_same_bits_on_every_instruction_set_and_thread_count(seed):
    def everything(isa, threads):
        torchq._library.native.use_isa(isa)
        torch.set_num_threads(threads)
        case = random_case(5000 + seed)
        arguments = (*case.on("cpu"), case.qtype)
        results = [
            ops.quantize(*arguments, **case.blocks),
            ops.fake_quantize(*arguments, **case.blocks),
            *ops._quantize_dynamic(
                arguments[0], *case.leaf_scheme, seed % 2, case.qtype in reference.PACKED_QTYPES
            ),
            *differentiate(*backward_case(seed), "cpu")[1],
        ]
        return [result for result in results if result is not None]

    expected = everything("portable", 1)
    for isa, threads in zip(ISAS, (3, 2, 5), strict=False):
        for pair in zip(everything(isa, threads), expected, strict=True):
            assert_same_bits(*pair)


def test_meta_kernels_predict_real_results(device, seed):
    case = random_case(6000 + seed, largest=3000)
    x, scale, zero_point = case.on(device)
    calls = [
        lambda x, s, z: [ops.quantize(x, s, z, case.qtype, **case.blocks)],
        lambda x, s, z: [ops.dequantize(x, s, z, case.qtype, **case.blocks)],
        lambda x, s, z: [ops.fake_quantize(x, s, z, case.qtype, **case.blocks)],
        lambda x, s, z: ops.quantize_dynamic(x, case.qtype, **case.blocks),
        lambda x, s, z: ops._fused_backward(
            x, s, z, *case.leaf_scheme, False, None, "fake_quantize", x, [True, True, False]
        )[:2],
    ]

    def meta(t):
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")

    for call in calls:
        real = call(x, scale, zero_point)
        predicted = call(meta(x), meta(scale), None if zero_point is None else meta(zero_point))
        assert [(t.shape, t.stride(), t.dtype) for t in predicted] == [
            (t.shape, t.stride(), t.dtype) for t in real
        ]
