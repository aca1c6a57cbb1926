"""Seeded random cases and exact comparison."""

import io
import math
import os
import random
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec

import level_reference
import pytest
import reference
import torch
from packaging.version import Version

import torchq

ops = torch.ops.torchq
ISAS = torchq._library.native.supported_isas()
# `make gpu` insists on the CUDA tests, so that they fail where they would have been left out.
ON_CUDA = os.environ.get("TORCHQ_TEST_CUDA") == "1" or (
    torch.cuda.is_available() and torchq._library.native.has_cuda()
)
# `make cuda-on-cpu` serves CPU tensors with the CUDA kernels.
EMULATES_CUDA = "cuda_on_cpu" in torchq.__file__
DEVICES = ["cpu", *["cuda"] * ON_CUDA]
SEEDS = range(int(os.environ.get("TORCHQ_TEST_SEEDS", "150")))

_SIZES = [1, 2, 3, 5, 7, 8, 16, 17, 31, 32, 33, 48, 64, 100, 128, 257, 1024, 1100, 4099, 20000]
_EXTENTS = [-1, -1, 1, 1, 2, 3, 4, 8, 12, 16, 20, 32, 32, 48, 64, 100, 128, 1000, 9001]


def is_at_least(package, release):
    return (
        bool(find_spec(package)) and Version(version(package)).release >= Version(release).release
    )


def needs(package, release):
    return pytest.mark.skipif(
        not is_at_least(package, release), reason=f"needs {package} {release}"
    )


def reseed(seed):
    """torch.manual_seed formats a stack trace for each absent device, which outlasts most tests."""
    torch.default_generator.manual_seed(seed)
    if ON_CUDA:
        torch.cuda.manual_seed_all(seed)


def assert_same_bits(actual, expected):
    """Tells -0.0 from 0.0, and takes any NaN for any other."""
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    a, b = actual.double(), expected.double()
    same = ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())
    assert same.all(), f"{a[~same][:5]} != {b[~same][:5]} at {(~same).nonzero()[:5].tolist()}"


def conversions(by_name):
    """Test parameters, with those that need TorchScript marked."""
    marks = dict.fromkeys(("script", "trace"), pytest.mark.torchscript)
    return [pytest.param(f, id=name, marks=marks.get(name, ())) for name, f in by_name.items()]


def captures(dynamic_shapes):
    """The ways to capture a model, given its arguments or its one argument."""

    def scripted(model, call):
        file = io.BytesIO()
        torch.jit.save(torch.jit.script(model), file)
        return torch.jit.load(io.BytesIO(file.getvalue()))

    def exported(model, call):
        args = call if isinstance(call, tuple) else (call,)
        program = torch.export.export(model, args, dynamic_shapes=dynamic_shapes)
        return program.run_decompositions({}).module()

    def compiled(model, call):
        return torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)

    def traced(model, inputs):
        return torch.jit.trace(model, inputs)

    ways = {"script": scripted, "trace": traced, "export": exported, "compile": compiled}
    return ways | {"fuse": torchq.fuse}


def bits_of(codes):
    return codes.view(torch.uint8)


def relaid(tensor, rng, device="cpu"):
    """The same values with other strides: permuted, offset by one element, or with gaps."""
    kind = rng.choice(["plain", "plain", "permuted", "permuted", "offset", "gaps"])
    order = list(range(tensor.ndim))
    if kind == "permuted":
        rng.shuffle(order)
    strides, span = [0] * tensor.ndim, 1
    for d in reversed(order):
        span *= rng.choice([1, 2]) if kind == "gaps" else 1
        strides[d] = span
        span *= max(tensor.shape[d], 1)
    offset = int(kind == "offset")
    memory = torch.empty(span + offset, dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


@dataclass
class Case:
    """CPU operands, with `on` to lay them out afresh on a device."""

    rng: random.Random
    x: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None
    qtype: str
    blocks: dict

    def on(self, device, *tensors):
        tensors = tensors or (self.x, self.scale, self.zero_point)
        return [None if t is None else relaid(t, self.rng, device) for t in tensors]

    @property
    def operands(self):
        return self.x, self.scale, self.zero_point, self.qtype

    @property
    def leaf_scheme(self):
        size = self.blocks.get("block_size")
        return self.qtype, self.blocks.get("axis"), [size] if isinstance(size, int) else size


def random_shape(rng, largest):
    rank = rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5])
    while math.prod(shape := rng.choices(_SIZES, k=rank)) > largest:
        pass
    return shape


def random_blocks(rng, rank, extents=_EXTENTS):
    kind = rng.choice(["tensor", "axis", "axis", "group", "group", "tile", "tile"]) if rank else ""
    if kind == "axis":
        return {"axis": rng.randrange(-rank, rank)}
    if kind == "group":
        return {"block_size": rng.choice(extents)}
    if kind == "tile":
        return {"block_size": rng.choices(extents, k=rng.randint(1, rank))}
    return {}


def random_case(seed, qtypes=reference.QTYPES, specials=True, largest=150_000):
    """Values that fall on ties, beside ties and beyond both ends of the range."""
    rng = random.Random(seed)
    reseed(seed)
    shape = random_shape(rng, largest)
    qtype = rng.choice([*qtypes, *(name for name in qtypes if name[-1] in "48")])
    dtype = rng.choice([torch.float32, *reference.FLOATS])
    blocks = random_blocks(rng, len(shape))
    scale_shape = reference.block_index(shape, **blocks)[0]
    qmin, qmax = reference.limits(qtype)

    scale = torch.rand(scale_shape, dtype=torch.float64) + 0.05
    scale = (scale * min(1, 2000 / qmax)).to(rng.choice([torch.float32] * 4 + reference.FLOATS))
    scale = scale.clamp(min=torch.finfo(scale.dtype).tiny)
    zero_point = torch.randint(qmin, qmax + 1, rng.choice([scale_shape, scale_shape, (), (1,)]))
    zero_point = rng.choice(
        [
            None,
            zero_point,
            zero_point.to(reference.storage(qtype)),
            (zero_point * 1.1 + 0.3).to(rng.choice([torch.float32, torch.float64])),
        ]
    )

    halves = ((torch.rand(shape, dtype=torch.float64) * 1.2 - 0.1) * 2 * (qmax - qmin)).round()
    steps = halves / 2 + qmin - reference.zero_points(zero_point, qtype, shape, **blocks)
    steps += torch.randn(shape) * (torch.rand(shape) < 0.5)
    x = (steps * reference.spread(scale.double(), shape, **blocks)).to(dtype)
    for special in [math.nan, math.inf, -math.inf, 1e30, -1e30, -0.0] if specials else []:
        x[torch.rand(shape) < 0.003] = torch.tensor(special).to(dtype)
    return Case(rng, x, scale, zero_point, qtype, blocks)


def random_qtensor(rng, shape, device="cpu", qtype=None, dtype=None):
    """Any scheme, with chosen parameters, a shared zero point, or offsets."""
    qtype = qtype or rng.choice(
        ["int8", "uint8", "int4", "uint4", *reference.QTYPES, *level_reference.QTYPES]
    )
    dtype = dtype or rng.choice([torch.float32, *reference.FLOATS])
    x = relaid(torch.randn(shape).to(dtype), rng, device)
    blocks = random_blocks(rng, len(shape), extents=[-1, -1, 1, 2, 3, 4, 4, 6, 8, 16])
    kind = rng.choice(["symmetric", "asymmetric", "shared", "offset", "half"])
    if qtype in level_reference.BLOCK_FORMATS:
        return torchq.quantize(x, qtype=qtype)
    if qtype in level_reference.ELEMENT_TYPES and kind != "half":
        kind = "symmetric"
    if kind in ("symmetric", "asymmetric"):
        return torchq.quantize(x, qtype=qtype, symmetric=kind == "symmetric", **blocks)
    if kind == "half":
        return torchq.quantize(x, qtype=qtype, scale_dtype=torch.bfloat16, **blocks)
    scale = ops.choose_qparams(x, qtype, **blocks)[0]
    shift = {"zero_point": 1} if kind == "shared" else {"offset": torch.randn_like(scale)}
    return torchq.quantize(x, scale, qtype=qtype, **shift, **blocks)


def operands(qt):
    """A QTensor as keywords for the ops linear and embedding."""
    q = qt.quantizer
    names = ("scale", "zero_point", "qtype", "axis", "block_size", "offset", "tensor_scale")
    return {"codes": qt.codes, **{name: getattr(q, name) for name in names}}


def assert_holds(actual, expected):
    """That a QTensor, or a plain tensor in its place, has the expected values."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    values = actual.dequantize() if isinstance(actual, torchq.QTensor) else actual
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
