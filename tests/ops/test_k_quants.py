"""The kernels of llama.cpp's k-quants, against their formula."""

import pytest
import torch
from support import EMULATES_CUDA, ISAS, assert_same_bits, ops
from tiny_models import relative_error

import torchq

UNEVEN = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
# The codes' type, the block, and the factors in a super-block.
TYPES = {
    "q2_k": ("uint2", 16, 2),
    "q3_k": ("int3", 16, 1),
    "q4_k": ("uint4", 32, 2),
    "q5_k": ("uint5", 32, 2),
    "q6_k": ("int6", 16, 1),
    "iq4_xs": ("uint4", 32, 1),
    "iq4_nl": ("uint4", 32, 0),
}
each_type = pytest.mark.parametrize("qtype", TYPES)


def random_matrix(qtype, rows, columns, device="cpu"):
    """Returns the ops' arguments, and the values that they stand for."""
    element, block, count = TYPES[qtype]
    bits, shape = int(element[-1]), (rows, columns // block)
    codes = torch.randint(1 << bits, (rows, columns), dtype=torch.uint8)
    codes = codes if element[0] == "u" else codes.char() - (1 << bits - 1)
    levels = torch.tensor(UNEVEN)[codes.long()] if qtype[0] == "i" else codes
    factors = torch.randn(rows, columns // 256, count).div(100).half() if count else None
    if count == 2:
        steps, drops = torch.randint(16 if block == 16 else 64, (2, *shape))
        scale = (steps + 16 * drops).byte() if block == 16 else (steps + 256 * drops).short()
    else:
        steps = scale = torch.randint(-32, 32, shape).char() if count else torch.randn(shape).half()
    values = levels.double() * steps.repeat_interleave(block, 1)
    if count:
        by_weight = factors.double().repeat_interleave(256, 1)
        values *= by_weight[..., 0]
        values -= by_weight[..., 1] * drops.repeat_interleave(block, 1) if count == 2 else 0
    arguments = {"codes": ops._pack(codes, element), "scale": scale}
    arguments |= {"tensor_scale": factors.flatten(1)} if count else {}
    arguments = {name: each.to(device) for name, each in arguments.items()}
    return arguments | {"qtype": qtype, "block_size": [block]}, values.float()


@each_type
@pytest.mark.parametrize(("rows", "columns"), [(1, 256), (5, 768), (3, 2304)])
def test_rows_decode_exactly(kernels, qtype, rows, columns):
    matrix, values = random_matrix(qtype, rows, columns, kernels)
    indices = torch.tensor([[rows - 1, 0], [rows // 2, 0]])
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        found = ops.embedding(indices.to(kernels), **matrix, dtype=dtype)
        assert torch.equal(found.cpu(), values[indices].to(dtype))


@each_type
@pytest.mark.parametrize("block", [None, 32, 256])
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"), [(1, 1, 256), (1, 67, 768), (3, 37, 256), (40, 50, 1280)]
)
def test_a_product_is_that_of_the_values(kernels, qtype, block, rows, outputs, columns):
    (matrix, values), x = (
        random_matrix(qtype, outputs, columns, kernels),
        torch.randn(rows, columns),
    )
    rounding = {"input_qtype": "int8", "input_block_size": block} if block else {}
    seen = torchq.quantize(x, qtype="int8", block_size=block).dequantize() if block else x
    found = ops.linear(x.to(kernels), **matrix, **rounding).cpu()
    bound = 1e-6 * seen.norm(dim=1, keepdim=True) * values.norm(dim=1)
    assert ((found - seen.double() @ values.double().T).abs() <= bound).all()


@pytest.mark.skipif(EMULATES_CUDA, reason="on CUDA the sums are torch's")
@each_type
@pytest.mark.parametrize("isa", ISAS)
def test_a_row_has_the_same_bits_in_any_batch(isa, qtype):
    torchq._library.native.use_isa(isa)
    (matrix, _), x = random_matrix(qtype, 70, 768), torch.randn(40, 768)
    rounding = {"input_qtype": "int8", "input_block_size": 32}
    whole = ops.linear(x, **matrix, **rounding)
    for rows in (1, 2, 7):
        assert_same_bits(ops.linear(x[:rows], **matrix, **rounding), whole[:rows])


@each_type
def test_the_input_has_a_gradient(device, qtype):
    matrix, values = random_matrix(qtype, 9, 256, device)
    x = torch.randn(2, 256, dtype=torch.float64, device=device, requires_grad=True)
    ops.linear(x, **matrix).sum().backward()
    assert relative_error(x.grad.cpu(), values.double().sum(0).expand(2, -1)) < 1e-12


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m | {"scale": m["scale"].float()}, "scale must be int16 of shape"),
        (lambda m: m | {"scale": m["scale"][:, :4]}, r"of shape \[4, 16\]"),
        (lambda m: m | {"tensor_scale": m["tensor_scale"][:1]}, "tensor_scale must be float16"),
        (lambda m: m | {"tensor_scale": None}, "a tensor_scale and no more"),
        (lambda m: m | {"block_size": [16]}, "takes block_size=32"),
        (lambda m: m | {"offset": m["scale"]}, "no zero_point or offset"),
        (lambda m: m | {"codes": m["codes"][:, :16]}, "a multiple of 256"),
    ],
)
def test_a_bad_matrix_is_refused(change, cause):
    with pytest.raises(RuntimeError, match=cause):
        ops.embedding(torch.tensor([0]), **change(random_matrix("q4_k", 4, 512)[0]))


def test_other_ops_say_what_the_types_are_for():
    with pytest.raises(RuntimeError, match="q4_k is for the weights of linear layers"):
        torchq.quantize(torch.randn(2, 256), qtype="q4_k", block_size=32)
