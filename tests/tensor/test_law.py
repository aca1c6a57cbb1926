"""op(qt) == op(qt.dequantize()), over random schemes and chains of ops."""

import io
import math
import random

import level_reference
import pytest
import reference
import torch
import torch.nn.functional as F
from support import SEEDS, assert_holds, assert_same_bits, random_qtensor

import torchq
from torchq import QTensor


def random_shape(rng):
    return rng.choices([1, 2, 3, 4, 6, 8, 12, 16, 24], k=rng.randint(1, 4))


def refactored(rng, count):
    shape = []
    while len(shape) < 3 and rng.random() < 0.75:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def random_op(rng, shape):
    """A name and a function of one tensor, which suits that shape."""
    rank = len(shape)
    dim, other = rng.randrange(-rank, rank), rng.randrange(-rank, rank)
    n = shape[dim]
    start, step = rng.randrange(n), rng.choice([1, 1, 1, 2, 3, 4])
    end = rng.randint(start + 1, n + 2)
    before = [slice(None)] * (dim % rank)
    order, size = rng.sample(range(rank), rank), refactored(rng, math.prod(shape))
    index, pick = torch.randint(n, (rng.randint(1, 5),)), rng.randrange(99)

    def one_of(pieces):
        return pieces[pick % len(pieces)]

    choices = {
        "slice": lambda t: t[(*before, slice(start, end, step))],
        "narrow": lambda t: t.narrow(dim, start, min(end, n) - start),
        "select": lambda t: t.select(dim, start - n * (pick % 2)),
        "split": lambda t: one_of(t.split(start + 1, dim)),
        "chunk": lambda t: one_of(t.chunk(step + 1, dim)),
        "tensor_split": lambda t: one_of(t.tensor_split([start, end], dim)),
        "unbind": lambda t: one_of(t.unbind(dim)),
        "index_select": lambda t: t.index_select(dim, index.to(t.device)),
        "index": lambda t: t[(*before, index - n * (pick % 2))],
        "cat": lambda t: torch.cat([t, t.narrow(dim, start, n - start), t], dim),
        "stack": lambda t: torch.stack([t, t], dim),
        "reshape": lambda t: t.reshape(size),
        "view": lambda t: t.contiguous().view(size),
        "flatten": lambda t: t.flatten(dim),
        "transpose": lambda t: t.transpose(dim, other),
        "permute": lambda t: t.permute(order),
        "squeeze": lambda t: t.squeeze(),
        "unsqueeze": lambda t: t.unsqueeze(dim),
        "expand": lambda t: t.expand(2, *(3 if n == 1 else -1 for n in shape)),
        "clone": lambda t: t.clone(),
        "contiguous": lambda t: t.contiguous(),
        "relu": torch.relu,
    }
    if rank == 4:
        choices["channels_last"] = lambda t: t.contiguous(memory_format=torch.channels_last)
    if rank in (3, 4):
        choices["max_pool2d"] = lambda t: F.max_pool2d(t, 2, step, 1, ceil_mode=pick % 2 == 1)
    return rng.choice(list(choices.items()))


def reloaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("seed", SEEDS)
def test_chains_of_ops_give_the_values_and_gradients_of_the_plain_tensor(device, seed):
    rng = random.Random(seed)
    for _ in range(5):
        leaf = random_qtensor(rng, random_shape(rng), device).requires_grad_()
        plain_leaf = leaf.detach().dequantize().requires_grad_()
        actual, expected = leaf, plain_leaf
        for _ in range(4):
            if (
                not isinstance(actual, QTensor)
                or not 0 < actual.numel() < 50_000
                or not actual.ndim
            ):
                break
            name, op = random_op(rng, actual.shape)
            source, actual, expected = actual, op(actual), op(expected)
            assert_holds(actual, expected)
            with torch.inference_mode():
                assert_holds(op(source.detach()), expected)
            if isinstance(actual, QTensor):
                assert actual.qtype == leaf.qtype, name
                assert_holds(reloaded(actual.detach()), expected)
        grad = torch.randn_like(expected).round()  # whole numbers add exactly, in any order
        assert_holds(
            *torch.autograd.grad(actual, leaf, grad),
            *torch.autograd.grad(expected, plain_leaf, grad),
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_cat_and_stack_of_unlike_schemes_lose_nothing(device, seed):
    rng = random.Random(seed)
    shape, qtype = random_shape(rng), rng.choice(reference.QTYPES + level_reference.QTYPES)
    dim = rng.randrange(len(shape))
    pieces = [random_qtensor(rng, shape, device, qtype, torch.float32) for _ in range(2)]
    assert_holds(torch.stack(pieces, dim), torch.stack([p.dequantize() for p in pieces], dim))
    shape[dim] = rng.choice([0, 4, 5])
    pieces.insert(seed % 3, random_qtensor(rng, shape, device, qtype, torch.float32))
    assert_holds(torch.cat(pieces, dim), torch.cat([p.dequantize() for p in pieces], dim))


STAYING = {
    "split": lambda t: t.split(3)[1],
    "split_channels": lambda t: t.split([1, 5], 1)[1],
    "chunk": lambda t: t.chunk(2, -1)[1],
    "tensor_split": lambda t: t.tensor_split(3)[2],
    "unbind": lambda t: t.unbind(1)[4],
    "slice": lambda t: t[1::2, 1:, :, 8:],
    "select": lambda t: t[-1],
    "narrow": lambda t: t.narrow(2, 1, 2),
    "index_select": lambda t: t.index_select(1, torch.tensor([5, 0, 0], device=t.device)),
    "cat": lambda t: torch.cat([t, t[:2]]),
    "stack": lambda t: torch.stack([t, t], 2),
    "view": lambda t: t.view(8, 2, 3, 4, 2, 8),
    "reshape": lambda t: t.transpose(0, 1).reshape(48, 64),
    "flatten": lambda t: t.flatten(),
    "transpose": lambda t: t.transpose(0, 3),
    "permute": lambda t: t.permute(2, 3, 0, 1),
    "squeeze": lambda t: t[:1].squeeze(),
    "unsqueeze": lambda t: t.unsqueeze(-1),
    "expand": lambda t: t[:, :1].expand(2, 8, 7, 4, 16),
    "clone": lambda t: t.clone(),
    "contiguous": lambda t: t.mT.contiguous(),
    "detach": lambda t: t.detach(),
    "relu": F.relu,
}
SCHEMES = [{}, {"axis": 0}, {"axis": 1}, {"block_size": 8}, {"block_size": [2, 4]}]
each_scheme = pytest.mark.parametrize("blocks", SCHEMES, ids=str)
each_storage = pytest.mark.parametrize("qtype", ["uint8", "int32", "uint16", "int4", "uint3"])


class Decodes(torch.profiler.profile):
    """Tells whether any value was decoded or quantized."""

    @property
    def happened(self):
        return any("quantize" in event.name for event in self.events())


def assert_stays_quantized(qt, mode):
    with mode(), Decodes(activities=[torch.profiler.ProfilerActivity.CPU]) as decodes:
        results = {name: op(qt) for name, op in STAYING.items()}
    assert not decodes.happened
    for name, op in STAYING.items():
        assert isinstance(results[name], QTensor), name
        assert_holds(results[name], op(qt.dequantize()))


@each_scheme
@each_storage
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_these_ops_stay_quantized_and_never_decode(device, blocks, qtype, mode):
    x = torch.randn(8, 6, 4, 16, device=device)
    qt = torchq.quantize(x, qtype=qtype, symmetric=False, **blocks)
    assert_stays_quantized(qt, mode)


@pytest.mark.parametrize("qtype", level_reference.QTYPES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_other_types_stay_quantized_too(device, qtype, mode):
    qt = torchq.quantize(torch.randn(8, 6, 4, 16, device=device), qtype=qtype)
    assert_stays_quantized(qt, mode)


@each_storage
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_max_pool2d_stays_quantized_and_picks_the_same_elements(device, qtype, dtype):
    qt = torchq.quantize(torch.randn(2, 3, 9, 9).to(device, dtype), qtype=qtype, axis=1)
    actual, expected = (F.max_pool2d(t, 3, 2, return_indices=True) for t in (qt, qt.dequantize()))
    assert actual[0].q_per_channel_axis() == 1
    assert_holds(actual[0], expected[0])
    assert_same_bits(actual[1], expected[1])


@each_scheme
@each_storage
def test_pieces_along_the_leading_dimension_are_views(device, blocks, qtype):
    qt = torchq.quantize(torch.randn(8, 6, 15, device=device), qtype=qtype, **blocks)
    for piece in (qt[3:], qt[1::2], qt[5], *qt.split(3), *qt.chunk(2), *qt.unbind(), qt.mT.mT):
        for part, whole in ((piece.codes, qt.codes), (piece.scale, qt.scale)):
            assert part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


def test_cat_keeps_the_plainest_scheme(device):
    x = torch.randn(4, 6, device=device)
    one, other = torchq.quantize(x, 0.5), torchq.quantize(x * 100, 2.0)
    assert torch.cat(one.split(1)).q_scale() == 0.5
    assert torch.stack([one, other]).q_per_channel_scales().tolist() == [0.5, 2]
    assert torch.cat([one, other]).quantizer.block_size == (4, -1)
    assert type(torch.cat([one, x])) is torch.Tensor


@pytest.mark.parametrize(
    "op", [lambda t: t[:, 1:], lambda t: t.diagonal(), lambda t: t.unbind(1)[0] + 0]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_plain_result_is_fresh(op, mode):
    qt = torchq.quantize(torch.randn(4, 8), block_size=4).requires_grad_()
    before = qt.detach().dequantize()
    with mode():
        result = op(qt)
        assert type(result) is torch.Tensor and result._base is None
        result.zero_()
    assert qt._version == 0
    assert_holds(qt, before)


@pytest.mark.parametrize("shape", [(), (0, 8), (8, 0)])
@pytest.mark.parametrize("qtype", ["int8", "int3", "nf4", "mxfp8", "nvfp4"])
def test_tensors_of_one_element_or_none(device, shape, qtype):
    divisible = shape and qtype not in level_reference.BLOCK_FORMATS
    for blocks in [{}, {"axis": 0}, {"block_size": 4}] if divisible else [{}]:
        qt = torchq.quantize(torch.ones(shape, device=device), qtype=qtype, **blocks)
        for op in (torch.flatten, torch.relu, torch.t, reloaded, lambda t: torch.stack([t, t])):
            assert_holds(op(qt), op(qt.dequantize()))


@pytest.mark.parametrize(
    "op",
    [
        lambda t: t[4],
        lambda t: t[[4]],
        lambda t: t[[-9]],
        lambda t: t.select(2, 0),
        lambda t: t.narrow(1, 6, 3),
        lambda t: t.view(5, -1),
        lambda t: t.t().view(-1),
        lambda t: t.expand(5, 8),
        lambda t: t.permute(0, 0),
        lambda t: t.split([1, 1]),
        lambda t: t.index_select(1, torch.tensor([8])),
        lambda t: torch.cat([t, t[:, :4]]),
        lambda t: torch.stack([t, t[:2]]),
    ],
)
def test_mistakes_raise_as_for_a_plain_tensor(op):
    qt = torchq.quantize(torch.randn(4, 8), qtype="int4", axis=0)
    with pytest.raises((IndexError, RuntimeError)) as expected:
        op(qt.dequantize())
    with pytest.raises(expected.type):
        op(qt)
