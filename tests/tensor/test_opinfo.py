"""The law on the operator samples that PyTorch ships."""

import importlib
import itertools
import os
import random
import re

import pytest
import torch
from support import reseed
from torch.utils._pytree import tree_leaves, tree_map_only

import torchq
from torchq import QTensor

op_db = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
SAMPLES = int(os.environ.get("TORCHQ_TEST_SAMPLES", "12"))
# Their results are uninitialized, or depend on memory around a tensor's elements.
UNDEFINED = ("empty", "new_empty", "as_strided.partial_views")
# These write to an argument.
WRITING = ("resize_", "resize_as_", "uniform", "cauchy", "exponential", "geometric", "log_normal")
WRITING += ("normal.in_place", "zero_", "_batch_norm_with_update", "_native_batch_norm_legit")
WRITING += ("nn.functional.instance_norm",)
# These claim to run on the CPU, but need a GPU.
ELSEWHERE = ("jiterator",)
OPS = [
    op
    for op in op_db
    if op.supports_dtype(torch.float32, "cpu")
    and not op.full_name.startswith(UNDEFINED + ELSEWHERE)
    and op.full_name not in WRITING
]


def quantized(rng, tensor):
    """Close to the sample, so that it mostly keeps to the operator's domain."""
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return tensor
    blocks = rng.choice([{}, {"axis": 0}, {"axis": -1}, {"block_size": 2}]) if tensor.ndim else {}
    return torchq.quantize(tensor, qtype=rng.choice(["int16", "int8", "int7"]), **blocks)


def outcome(op, operands, differentiate):
    """The results, followed by the gradients."""
    leaves = [t for t in tree_leaves(operands) if isinstance(t, torch.Tensor) and t.requires_grad]
    reseed(0)
    results = tree_leaves(op(operands[0], *operands[1], **operands[2]))
    outputs = [t for t in results if isinstance(t, torch.Tensor) and t.requires_grad]
    if differentiate and outputs and all(t.layout == torch.strided for t in outputs):
        grads = [torch.randn(t.shape, dtype=t.dtype) for t in outputs]
        results += torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
    return tree_map_only(QTensor, QTensor.dequantize, results)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_an_operator_sees_the_dequantized_values(op):
    torch.set_num_threads(1)  # some operators race on repeated indices
    rng = random.Random(op.full_name)
    differentiate = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    # op.sample_inputs gives these too, but takes longer to inspect the stack than the test to run.
    samples = op.sample_inputs_func(op, "cpu", torch.float32, differentiate)

    def leaf(tensor):
        return quantized(rng, tensor.detach()).requires_grad_(tensor.requires_grad)

    def plain(tensor):
        return tensor.detach().dequantize().requires_grad_(tensor.requires_grad)

    compared = 0
    for sample in itertools.islice(samples, SAMPLES):
        operands = tree_map_only(torch.Tensor, leaf, (sample.input, sample.args, sample.kwargs))
        decoded = tree_map_only(QTensor, plain, operands)
        try:
            expected = outcome(op, decoded, differentiate)
        except Exception as error:  # rounding took the sample out of the domain
            with pytest.raises(type(error), match=re.escape(str(error)[:40])):
                outcome(op, operands, differentiate)
        else:
            compared += 1
            torch.testing.assert_close(
                outcome(op, operands, differentiate), expected, equal_nan=True
            )
    assert compared, "every sample raised, so nothing was compared"
