"""What CUDA adds to the contract: streams, graphs, and never waiting for the device."""

import math
from dataclasses import replace

import level_reference
import pytest
import reference
import torch
from support import ON_CUDA, assert_same_bits, ops
from torch.utils._python_dispatch import TorchDispatchMode

import torchq

needs_cuda = pytest.mark.skipif(not ON_CUDA, reason="needs a GPU and a CUDA build")
GRANULARITIES = [{}, {"axis": 0}, {"axis": 1}, {"block_size": 128}, {"block_size": [48, 20]}]


def every_kernel(x, blocks):
    codes, scale, zero_point = ops.quantize_dynamic(x, symmetric=False, **blocks)
    leaves = [t.detach().requires_grad_() for t in (x, scale * 0.5, zero_point.float())]
    fake = ops.fake_quantize(*leaves, **blocks)
    packed = torchq.quantize(x, qtype="int3", **blocks)
    return [
        codes,
        ops.quantize(x, 0.1, 3),
        ops.dequantize(codes, scale, zero_point, **blocks),
        fake.detach(),
        packed.dequantize(),
        packed.int_repr(),
        ops._pack(packed.int_repr(), "int3"),
        ops.fake_quantize_offset(x, scale, scale * 0.3, **blocks),
        ops.requantize(codes.int() * 999, scale, None, scale * 777, zero_point, **blocks),
        ops.dequantize_range(*ops.quantize_range(x, x.min(), x.max())),
        *(
            torchq.quantize(x, qtype=name, **blocks).dequantize()
            for name in level_reference.ELEMENT_TYPES
        ),
        *(torchq.quantize(x, qtype=name).dequantize() for name in level_reference.BLOCK_FORMATS),
        *torch.autograd.grad(fake, leaves, x),
    ]


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


def test_every_cpu_kernel_has_a_cuda_counterpart():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torchq::")]
    on_cpu, on_cuda = (
        {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}
        for key in ("CPU", "CUDA")
    )
    # On CUDA, embedding is a gather and a dequantize, and ATen does the rest of these.
    own = "look_up", "resident_copy", "rotate_on_cpu", "transpose_on_cpu"
    assert on_cpu == on_cuda | {f"torchq::_{name}" for name in own}


@pytest.mark.skipif(torchq._library.native.has_cuda(), reason="needs a build without CUDA")
def test_a_cpu_build_says_how_to_rebuild():
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match="TORCHQ_CUDA=1"):
        ops.choose_qparams.default.redispatch(cuda, torch.ones(3))


@needs_cuda
@pytest.mark.parametrize("blocks", GRANULARITIES, ids=str)
class TestEveryKernel:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("shape", [(3000, 4096), (70, 100_001), (100_001, 70)])
    def test_large_tensors_match_the_cpu_and_repeat_exactly(self, blocks, shape, dtype):
        x = torch.randn(shape).to(dtype)
        actual, expected = every_kernel(x.cuda(), blocks), every_kernel(x, blocks)
        assert_all_same(actual[:-2], expected[:-2])
        for sums, cpu_sums in zip(actual[-2:], expected[-2:], strict=True):
            bound = 1e-4 * cpu_sums.abs().max().item() + 1e-3
            torch.testing.assert_close(sums.cpu(), cpu_sums, rtol=0, atol=bound)
        assert_all_same(every_kernel(x.cuda(), blocks)[-2:], actual[-2:])

    def test_runs_on_the_current_stream_without_waiting(self, blocks):
        source = torch.randn(300, 1001, device="cuda")
        x, stream = torch.zeros_like(source), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # Loading a kernel and growing the allocator's pool may wait.
            expected = [t.cpu() for t in every_kernel(source, blocks)]
            torch.cuda._sleep(1_000_000_000)
            actual = every_kernel(x.copy_(source), blocks)
            assert not stream.query()
        stream.synchronize()
        assert_all_same(actual, expected)

    def test_replays_in_a_graph(self, blocks):
        x = torch.randn(300, 1001, device="cuda")
        every_kernel(x, blocks)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = every_kernel(x, blocks)
        x.normal_(std=3)
        graph.replay()
        assert_all_same(results, every_kernel(x, blocks))


@pytest.mark.skipif(not ON_CUDA or torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    x = torch.randn(300, 1001, device="cuda:0")
    assert_all_same(every_kernel(x.to("cuda:1"), {}), every_kernel(x, {}))


@needs_cuda
def test_cpu_parameters_of_no_dimensions_work_and_get_gradients():
    def results(x):
        leaves = [torch.tensor(value, requires_grad=True) for value in (0.25, 100.0)]
        fake = ops.fake_quantize(x, *leaves)
        return fake, *torch.autograd.grad(fake.sum(), leaves)

    x = torch.arange(-400, 400) / 16
    assert_all_same(results(x.cuda()), results(x))
    with pytest.raises(RuntimeError, match="scale is on device cpu"):
        ops.quantize(x.cuda(), torch.ones(1))


@needs_cuda
def test_a_graph_draws_fresh_noise_at_each_replay():
    x, scale = torch.full((999,), 0.5, device="cuda"), torch.ones((), device="cuda")
    ops.quantize_stochastic(x, scale)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        codes = ops.quantize_stochastic(x, scale)
    graph.replay()
    first = codes.clone()
    graph.replay()
    assert not first.equal(codes)


@needs_cuda
def test_unchecked_parameters_follow_the_formula():
    scale, zero_point = torch.tensor([0, -0.5, math.inf, math.nan]), torch.tensor([1, 300, -300, 5])
    x = torch.randint(-9, 9, (4, 100)).float()
    for op in ("quantize", "fake_quantize"):
        actual = getattr(ops, op)(x.cuda(), scale.cuda(), zero_point.cuda(), axis=0)
        assert_same_bits(actual, getattr(reference, op)(x, scale, zero_point, axis=0))


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.overloadpacket, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("scheme", [{}, {"symmetric": False}, {"offsets": True}])
def test_no_scale_comes_from_dividing_by_a_plain_number(scheme):
    """CUDA would multiply by its reciprocal, and so choose other scales than the CPU."""
    recipe = torchq.Recipe(torchq.Weights("int4", 32, offsets="offsets" in scheme))
    with Recording() as recording:
        for scales in ("data", "average", "learned"):
            torchq.nn.FakeQuantize("int4", scales=scales, **scheme)(torch.randn(8))
        torchq.quantize_model(torch.nn.Linear(64, 4), recipe)
    divisors = [args[1] for op, args, _ in recording.calls if op == torch.ops.aten.div]
    numbers = [divisor for divisor in divisors if not isinstance(divisor, torch.Tensor)]
    assert divisors and all(math.log2(number).is_integer() for number in numbers)


def test_a_number_as_the_scale_is_not_copied_to_the_device():
    """Such a copy would wait for the device. The meta device stands for a GPU."""
    with Recording() as recording:
        qt = torchq._tensor.encoding._stored_copy(
            torchq._tensor.grid.Parameters(torch.tensor(0.5), torch.tensor(3)),
            torchq._tensor.scheme.Scheme("int8", None, None),
            torch.device("meta"),
            torch.float32,
        )
    assert qt.scale.is_meta and qt.zero_point.is_meta
    copies = [kwargs for op, _, kwargs in recording.calls if op == torch.ops.aten._to_copy]
    assert all(kwargs.get("device") != torch.device("meta") for kwargs in copies)


@needs_cuda
@pytest.mark.parametrize("rows", [1, 16, 64, 127, 256])
@pytest.mark.parametrize(
    "recipe", ["int8", "int4", "int2", "w4a16", "fp8", "nf4", "nvfp4", "mxfp4"]
)
@pytest.mark.parametrize(("columns", "outputs"), [(9216, 3072), (4096, 14336), (1536, 576)])
def test_large_layers_are_right_and_replay_in_a_graph(rows, recipe, columns, outputs):
    source = torch.nn.Linear(columns, outputs, device="cuda", dtype=torch.bfloat16)
    # The search would run on the CPU, and take most of the time.
    preset = torchq.Recipe.of(recipe)
    plain = replace(preset, weights=replace(preset.weights, search=False))
    layer = torchq.nn.Linear.from_float(source.requires_grad_(False), plain)
    x = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual, stored = layer(x), torchq.quantize(x, 0.1, 3)
    x.normal_()
    graph.replay()
    assert_same_bits(actual, layer(x))
    assert_same_bits(stored.dequantize(), torchq.quantize(x, 0.1, 3).dequantize())
    if recipe == "fp8" and rows > 64:
        x = torchq.fake_quantize(x.float(), qtype="float8_e4m3fn", block_size=-1)
    expected = x.float() @ layer.weight.float().dequantize().T + layer.bias
    assert (actual - expected).norm() < 0.01 * expected.norm()
