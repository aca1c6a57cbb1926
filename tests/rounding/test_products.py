"""The products in 8 bits that calibration takes of large matrices."""

import pytest
import torch
from support import assert_same_bits, ops
from tiny_models import relative_error

from torchq._rounding import gptq, products


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (16, 64), (33, 130), (300, 7)])
def test_a_transposed_copy_is_exact(kernels, dtype, shape):
    x = torch.randn(shape[0], shape[1] + 3).to(dtype)[:, 3:]
    assert_same_bits(ops._transpose_on_cpu(x), x.T.float())


@pytest.mark.parametrize("turned", [(), (0,), (1,), (0, 1)])
def test_a_rough_product_is_off_by_one_percent_in_any_layout(turned):
    operands = [torch.randn(200, 333), torch.randn(333, 270)]
    for index in turned:
        operands[index] = operands[index].T.contiguous().T
    assert 0.001 < relative_error(products.rough_product(*operands), torch.mm(*operands)) < 0.01


def test_small_and_double_products_are_exact():
    for size, dtype in (100, torch.float32), (300, torch.float64):
        x = torch.randn(size, size, dtype=dtype)
        assert_same_bits(products.rough_product(x, x), x @ x)


def test_a_hessian_of_few_rows_with_outliers_stays_positive_semidefinite():
    x = torch.randn(400, 3) @ torch.randn(3, 600) * torch.logspace(-6, 6, 600)
    x[0] *= 1000
    found = products.mirror(products.add_products(products.add_products(None, x[:200]), x[200:]))
    norms = x.double().norm(dim=0)
    unit, expected = (each / norms.outer(norms) for each in (found, x.T.double() @ x.double()))
    assert (unit - expected).abs().max() < 0.02 and torch.linalg.eigvalsh(unit).min() > -1e-4


def test_curvature_serves_weak_inputs_as_well_as_strong_ones():
    x = (torch.randn(900, 300) + torch.randn(900, 1)) * torch.logspace(-4, 4, 300)
    hessian, rows = x.T @ x, torch.randn(20, 300) / x.norm(dim=0)
    found = gptq.Curvature(hessian.clone()).times(rows)
    assert ((found - rows @ hessian).norm(dim=0) < 0.03 * (rows @ hessian).norm(dim=0)).all()
