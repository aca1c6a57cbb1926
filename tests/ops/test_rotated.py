"""The rotated types' kernels and searches, against the format's description."""

import itertools

import numpy as np
import pytest
import rotated_reference as reference
import torch
from rotated_reference import ROTATED
from support import EMULATES_CUDA, ISAS, assert_same_bits, ops
from tiny_models import relative_error

import torchq

each_type = pytest.mark.parametrize("qtype", ROTATED)
WIDTHS = [1, 2, 3, 7, 31, 64, 100, 255, 256, 257, 576]


def random_matrix(qtype, rows, columns, device="cpu"):
    """Any codes are valid."""
    shape = rows, reference.row_bytes(int(qtype[-1]), columns)
    codes = torch.randint(256, shape, dtype=torch.uint8)
    scale, by_column = torch.rand(rows).add(0.1) / 64, torch.randn(columns)
    return codes.to(device), scale.bfloat16().to(device), by_column.bfloat16().to(device)


def linear(x, matrix, qtype, bias=None, rounds=True):
    codes, scale, by_column = matrix
    options = {"tensor_scale": by_column, "input_qtype": "int8" if rounds else None}
    return ops.linear(x, codes, scale, qtype=qtype, axis=0, bias=bias, **options)


def look_up(indices, matrix, qtype, dtype=torch.float32):
    codes, scale, by_column = matrix
    return ops.embedding(
        indices, codes, scale, qtype=qtype, axis=0, tensor_scale=by_column, dtype=dtype
    )


@each_type
@pytest.mark.parametrize("columns", WIDTHS)
def test_rows_decode_as_the_format_says(kernels, qtype, columns):
    matrix, indices = random_matrix(qtype, 5, columns, kernels), torch.tensor([[4, 0], [2, 4]])
    expected = reference.decoded(*matrix, qtype)[indices]
    for dtype, most in (torch.float32, 1e-6), (torch.float64, 1e-14), (torch.bfloat16, 4e-3):
        found = look_up(indices.to(kernels), matrix, qtype, dtype)
        assert found.dtype == dtype and relative_error(found.cpu(), expected) < most


@each_type
@pytest.mark.parametrize("columns", [*WIDTHS, 1030, 2100])
def test_a_product_is_one_exact_sum_of_the_rotated_input(kernels, qtype, columns):
    matrix, x = random_matrix(qtype, 37, columns, kernels), torch.randn(23, columns).to(kernels)
    rotated = ops._rotate(x, matrix[2])
    assert (
        relative_error(rotated.cpu(), (x * matrix[2]).cpu().double() @ reference.rotation(columns))
        < 1e-6
    )
    rounded = torchq.quantize(rotated, axis=0).dequantize().cpu().double()
    expected = rounded @ reference.scaled_levels(*matrix[:2], qtype, columns).T
    for rows in (1, 2, 3, 7, 23):
        found = linear(x[:rows], matrix, qtype).cpu()
        assert relative_error(found, expected[:rows]) < 2e-6


@pytest.mark.skipif(EMULATES_CUDA, reason="on CUDA the sums are torch's")
@each_type
def test_a_row_has_the_same_bits_in_any_batch_on_any_cpu(qtype):
    matrix, x, bias = random_matrix(qtype, 70, 1000), torch.randn(300, 1000), torch.randn(70)
    expected, values = linear(x, matrix, qtype, bias), look_up(torch.arange(70), matrix, qtype)
    for threads, isa in enumerate(ISAS, 1):
        torchq._library.native.use_isa(isa)
        torch.set_num_threads(threads)
        for rows in (1, 2, 5, 6, 13, 300):
            assert_same_bits(linear(x[-rows:], matrix, qtype, bias), expected[-rows:])
        assert_same_bits(look_up(torch.arange(70), matrix, qtype), values)


@each_type
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rounds", [False, True])
def test_any_input_meets_the_decoded_weights(device, qtype, dtype, rounds):
    matrix, x = random_matrix(qtype, 9, 200, device), torch.randn(2, 3, 200).to(device, dtype)
    bias = torch.randn(9).to(x)
    expected = x.cpu().double() @ reference.decoded(*matrix, qtype).T + bias.cpu()
    found = linear(x, matrix, qtype, bias, rounds)
    assert found.dtype == dtype and found.shape == (2, 3, 9)
    assert relative_error(found.cpu(), expected) < 0.015 * rounds + 4 * torch.finfo(dtype).eps
    assert linear(x[:0], matrix, qtype, bias, rounds).shape == (0, 3, 9)


def test_a_row_that_is_too_long_for_one_sum_is_right(device):
    matrix, x = random_matrix("rot6", 2, 70_001, device), torch.randn(1, 70_001, device=device)
    expected = x @ look_up(torch.arange(2, device=device), matrix, "rot6").T
    assert relative_error(linear(x, matrix, "rot6"), expected) < 0.05


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_only_its_row(kernels, spoiler):
    matrix, x = random_matrix("rot4", 9, 100, kernels), torch.randn(3, 100, device=kernels)
    x[1, 99] = spoiler
    assert linear(x, matrix, "rot4").isnan().sum(1).tolist() == [0, 9, 0]


def test_the_input_and_both_scales_have_gradients(device):
    codes, *scales = random_matrix("rot3", 4, 11, device)
    leaves = [each.double().requires_grad_() for each in (torch.randn(2, 11).to(device), *scales)]
    for inputs in leaves, [leaves[0], *scales]:
        assert torch.autograd.gradcheck(
            lambda x, *own: linear(x, (codes, *own), "rot3", rounds=False), inputs
        )
    exact, straight_through = (
        torch.autograd.grad(
            linear(leaves[0], (codes, *scales), "rot3", None, each).sum(), leaves[0]
        )
        for each in (False, True)
    )
    torch.testing.assert_close(straight_through, exact)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"axis": None}, "takes axis=0"),
        ({"tensor_scale": None}, "a tensor_scale for each column"),
        ({"tensor_scale": torch.ones(15)}, r"tensor_scale must have shape \[16\]"),
        ({"scale": torch.ones(2)}, r"scale must have shape \[3\]"),
        ({"offset": torch.ones(3)}, "no zero_point or offset"),
        ({"codes": torch.zeros(3, 7, dtype=torch.uint8)}, "shape"),
        ({"input_qtype": "int8", "input_scale": torch.ones(())}, "takes no input_scale"),
    ],
)
def test_a_bad_matrix_is_refused(change, cause):
    given = dict(zip(("codes", "scale", "tensor_scale"), random_matrix("rot4", 3, 16), strict=True))
    with pytest.raises(RuntimeError, match=cause):
        ops.linear(torch.ones(16), **given | {"qtype": "rot4", "axis": 0} | change)


def test_a_bad_use_of_a_rotated_type_says_what_it_is_for():
    with pytest.raises((RuntimeError, ValueError), match=r"rot4 is for .* torchq\.quantize_model"):
        torchq.quantize(torch.ones(4, 4), qtype="rot4")


@pytest.mark.parametrize(("qtype", "steps"), [("rot2", 7), ("rot3", 5), ("rot5", 3)])
def test_the_trellis_search_finds_the_best_of_all_codes(kernels, qtype, steps):
    bits = int(qtype[-1])
    every = np.array(list(itertools.product(range(2**bits), repeat=steps)))
    possible = reference.levels_of(every[:, None], bits).float()
    targets, states = 30 * torch.randn(steps, 19), torch.zeros(19, dtype=torch.uint8).to(kernels)
    codes, levels = ops._search_trellis(targets.to(kernels), states, qtype, steps)
    best = torch.cdist(targets.T.double(), possible.double()).argmin(1)
    assert codes.T.tolist() == every[best].tolist() and levels.T.cpu().equal(possible[best])
