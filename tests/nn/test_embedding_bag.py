"""EmbeddingBag, against torch's on the decoded table."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from support import SEEDS, assert_same_bits, captures, conversions, random_qtensor, relaid, reseed
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torchq

MODES = "sum", "mean", "max"
FOUR_BITS = torchq.Weights("uint4", block_size=32, offsets=True, scale_dtype=torch.float16)
TABLES = [
    torchq.Recipe().embeddings,
    FOUR_BITS,
    torchq.Weights("uint8", offsets=True),
    torchq.Weights("uint4", offsets=True),
    torchq.Weights("int8", block_size=48, offsets=True, scale_dtype=torch.bfloat16),
    torchq.Weights("int4", block_size=16),
    torchq.Weights("nf4", block_size=64),
    *map(torchq.Weights, ["float8_e4m3fn", "float8_e5m2", "mxfp4", "mxfp8", "nvfp4"]),
]


def random_table(rng, shape):
    kind = rng.random()
    if kind < 0.25:
        return random_qtensor(rng, shape)
    if kind < 0.45:
        blocks = rng.choice([{}, {"axis": 0}, {"block_size": 32}, {"block_size": (3, 16)}])
        qtype = rng.choice(["int8", "uint8", "int4", "uint4"])
        return torchq.quantize(torch.randn(shape) + 1, qtype=qtype, symmetric=False, **blocks)
    source = nn.Embedding(*shape, dtype=rng.choice([torch.float32] * 4 + [torch.bfloat16]))
    recipe = torchq.Recipe(embeddings=rng.choice(TABLES))
    return torchq.nn.Embedding.from_float(source, recipe).weight


def random_bags(rng, rows, *, has_last):
    dtype = rng.choice([torch.int64, torch.int32])
    lengths = torch.tensor(rng.choices([0, 0, 1, 1, 2, 5, 16, 17, 70], k=rng.choice([1, 3, 60])))
    edges = F.pad(lengths.cumsum(0), [1, 0]).to(dtype)
    return torch.randint(rows, (edges[-1],), dtype=dtype), edges if has_last else edges[:-1]


def test_random_bags(kernels):
    for seed in SEEDS:
        rng = random.Random(seed)
        reseed(seed)
        rows, columns = (
            rng.choice([1, 2, 9, 200]),
            rng.choice([1, 3, 16, 17, 32, 50, 96, 256, 1100]),
        )
        table = random_table(rng, (rows, columns))
        options = {
            "mode": rng.choice(MODES),
            "include_last_offset": rng.random() < 0.5,
            "padding_idx": rng.choice([None, None, 0, -1]),
        }
        indices, offsets = random_bags(rng, rows, has_last=options["include_last_offset"])
        if rng.random() < 0.25:
            indices, offsets = torch.randint(rows, (rng.randint(1, 9), rng.randint(1, 40))), None
        is_weighted = options["mode"] == "sum" and rng.random() < 0.5
        weights = torch.randn(indices.shape).to(table.dtype) if is_weighted else None

        layer = torchq.nn.EmbeddingBag(table, **options).to(kernels)
        call = indices, offsets, weights
        actual = layer(*(None if t is None else relaid(t, rng, kernels) for t in call))
        values = table.double().dequantize()
        weights = None if weights is None else weights.double()
        expected = F.embedding_bag(indices, values, offsets, per_sample_weights=weights, **options)
        assert actual.dtype == table.dtype
        tolerance = {"rtol": 4 * torch.finfo(table.dtype).eps, "atol": 1e-4}
        assert_close(
            actual.cpu().double(), expected, **tolerance, msg=lambda m, s=seed: f"{s}: {m}"
        )


@pytest.mark.parametrize("weights", TABLES)
def test_a_bag_of_one_row_has_the_bits_of_that_row(kernels, weights):
    source = nn.EmbeddingBag(40, 100, mode="max")
    layer = torchq.nn.EmbeddingBag.from_float(source, torchq.Recipe(embeddings=weights)).to(kernels)
    assert_same_bits(layer(torch.arange(40, device=kernels)[:, None]), layer.weight.dequantize())


def test_threads_share_bags_of_any_lengths():
    layer = torchq.nn.EmbeddingBag.from_float(nn.EmbeddingBag(500, 64))
    indices, offsets = torch.randint(500, (9000,)), torch.tensor([0, 0, 1, 8000, 8000, 9000, 9000])
    expected = F.embedding_bag(indices, layer.weight.dequantize(), offsets)
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results.append(layer(indices, offsets))
        assert_same_bits(results[-1], results[0])
    assert_close(results[0], expected)


# The first has the kernel, and the second is composed of other ops.
@pytest.fixture(params=["int8", "int3"])
def table(request):
    return torchq.quantize(torch.randn(10, 16), qtype=request.param, axis=0)


def test_no_bags_and_indices_beyond_the_last_offset(table):
    none, indices = torch.zeros(0, dtype=torch.int64), torch.tensor([1, 2, 3])
    layer = torchq.nn.EmbeddingBag(table, mode="sum")
    assert layer(none, none).shape == layer(indices, none).shape == (0, 16)
    assert_same_bits(layer(none.view(2, 0)), torch.zeros(2, 16))
    layer.include_last_offset = True
    assert layer(indices, torch.tensor([0])).shape == (0, 16)
    assert_close(layer(indices, torch.tensor([0, 2])), table.dequantize()[1:3].sum(0, True))


@pytest.mark.parametrize(
    ("indices", "offsets", "weights", "message"),
    [
        ([1, 10], [0], None, "out of range"),
        ([1] * 5000 + [-1], [0, 2500], None, "out of range"),
        ([2**62, 1], [0], None, "out of range"),
        ([1, 2], [1], None, "must start at 0"),
        ([1, 2], [0, 3], None, r"offsets\[1\] is 3"),
        ([1, 2, 3], [0, 2, 1], None, r"offsets\[2\] is 1"),
        ([1, 2], [0, -1], None, r"offsets\[1\] is -1"),
        ([1.0], [0], None, "indices must be int64 or int32"),
        ([1], [0.0], None, "offsets must be int64 or int32"),
        ([1], None, None, "1-D indices with offsets"),
        ([[1]], [0], None, "2-D indices without"),
        ([1], [[0]], None, "offsets must be 1-D"),
        ([1, 2], [0], [1.0], "the indices' shape"),
        ([1], [0], [1], "per_sample_weights must be float32"),
    ],
)
def test_bad_bags_raise(table, indices, offsets, weights, message):
    call = [None if each is None else torch.tensor(each) for each in (indices, offsets, weights)]
    with pytest.raises((RuntimeError, ValueError, IndexError), match=message):
        torchq.nn.EmbeddingBag(table, mode="sum")(*call)


def test_bad_options_raise(table):
    with pytest.raises(ValueError, match="mode must be"):
        torchq.nn.EmbeddingBag(table, mode="min")
    with pytest.raises(ValueError, match="padding_idx 10 is out of range"):
        torchq.nn.EmbeddingBag(table, 10)
    with pytest.raises(NotImplementedError, match="need the mode 'sum'"):
        torchq.nn.EmbeddingBag(table)(torch.tensor([[1]]), None, torch.ones(1, 1))
    empty = torch.zeros(0, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="at least one offset"):
        torchq.nn.EmbeddingBag(table, include_last_offset=True)(empty, empty)


def test_per_sample_weights_have_a_gradient(table, device):
    layer = torchq.nn.EmbeddingBag(table, 3, mode="sum").to(device)
    plain = torchq.dequantize_model(copy.deepcopy(layer))
    indices, offsets = torch.arange(10, device=device), torch.tensor([0, 2, 2, 7], device=device)
    weights = torch.randn(10, device=device, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(each(indices, offsets, weights).square().sum(), weights)
        for each in (layer, plain)
    )
    assert_close(actual, expected)


class Model(nn.Module):
    """Has a bag of each mode, of which one is tied to an embedding."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 48)
        self.sums = nn.EmbeddingBag(30, 48, mode="sum", padding_idx=2)
        self.means = nn.EmbeddingBag(30, 48, padding_idx=-1, include_last_offset=True)
        self.maxima = nn.EmbeddingBag(30, 48, mode="max", padding_idx=29)
        self.sums.weight = self.words.weight

    def forward(self, indices, offsets, weights, grid):
        edges = torch.cat([offsets, torch.ones_like(indices).sum(0, keepdim=True)])
        pooled = self.sums(indices, offsets, weights), self.means(indices, edges)
        return torch.cat(
            [*pooled, self.maxima(indices, offsets), self.means(grid), self.words(offsets)]
        )


def example(count=12, bags=4):
    # The first bag holds nothing but padding, for two of the layers.
    offsets = torch.tensor([0, 1, 1, 7, count, count])[:bags]
    indices = torch.cat([torch.tensor([29, 2]), torch.randint(30, (count - 2,))])
    return indices, offsets, torch.randn(count), torch.randint(30, (bags + 1, count - 7))


ANY_SIZES = [{0: Dim.DYNAMIC}] * 3 + [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]


def test_a_model_keeps_its_tie_and_comes_back():
    source = Model()
    model = torchq.quantize_model(copy.deepcopy(source), calibration=[example()])
    assert type(model.sums) is type(model.maxima) is torchq.nn.EmbeddingBag
    assert model.sums.matrix is model.words.matrix
    call = example()
    assert_close(model(*call), source(*call), rtol=0, atol=0.1)
    assert "maxima" in str(torchq.report(model, source, [call]))
    plain = torchq.dequantize_model(copy.deepcopy(model))
    assert type(plain.sums) is nn.EmbeddingBag and plain.sums.weight is plain.words.weight
    assert_close(model(*call), plain(*call))


def test_max_norm_is_an_obstacle():
    model = nn.Sequential(nn.EmbeddingBag(9, 32, max_norm=1.0), nn.Linear(32, 4))
    assert type(torchq.quantize_model(model)[0]) is nn.EmbeddingBag
    assert "max_norm" in str(torchq.report(model))
    with pytest.raises(ValueError, match="max_norm"):
        torchq.nn.EmbeddingBag.from_float(model[0])


def test_checkpoints(tmp_path):
    model, call = torchq.quantize_model(Model()), example()
    torchq.save(model, tmp_path / "model.safetensors")
    other = torchq.quantize_model(Model())
    other.load_state_dict(model.state_dict())
    loaded = torchq.load(Model(), tmp_path / "model.safetensors")
    for each in (other, loaded, pickle.loads(pickle.dumps(model))):
        assert each.sums.matrix is each.words.matrix
        assert_same_bits(each(*call), model(*call))


CAPTURES = captures(ANY_SIZES)


@pytest.mark.parametrize("capture", conversions(CAPTURES))
def test_captured_models_take_other_sizes(capture):
    model = torchq.quantize_model(Model(), overrides={"means": FOUR_BITS}).eval()
    captured = capture(model, example())
    for call in (example(), example(count=20, bags=6)):
        assert_close(captured(*call), model(*call))


def test_compiled_weights_have_a_gradient():
    table = torchq.quantize(torch.randn(10, 16), axis=0)
    layer = torchq.nn.EmbeddingBag(table, 2, mode="sum")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, stance in ((9, "default"), (7, "fail_on_recompile")):
        indices, weights = torch.arange(count), torch.randn(count, requires_grad=True)
        with torch.compiler.set_stance(stance):
            compiled(indices, torch.tensor([0, 4]), weights).sum().backward()
        assert_close(weights.grad, table.dequantize()[:count].sum(1) * (indices != 2))


def test_a_jagged_input():
    prepared = torchq.prepare_qat(nn.EmbeddingBag(30, 32, mode="sum"))
    layer = torchq.convert(copy.deepcopy(prepared))
    indices, offsets, weights = torch.randint(30, (9,)), torch.tensor([0, 4, 4, 9]), torch.randn(9)
    bags, shares = (torch.nested.nested_tensor_from_jagged(t, offsets) for t in (indices, weights))
    for each in (prepared, layer):
        assert_close(each(bags, None, shares), layer(indices, offsets[:-1], weights))


@pytest.mark.parametrize("weights", [FOUR_BITS, torchq.Weights("nvfp4")])
def test_training_rounds_as_the_converted_model_does(weights):
    source, call = Model(), example()
    model = torchq.prepare_qat(copy.deepcopy(source), torchq.Recipe(embeddings=weights))
    assert type(model.sums) is torchq.nn.qat.EmbeddingBag
    trained = model(*call)
    for each in (trained, source(*call)):
        each.sum().backward()
    # The gradient passes straight through the rounding, but for a few values at a block's ends.
    for name in ("sums", "means"):
        actual, expected = (m.get_submodule(name).weight.grad for m in (model, source))
        assert torch.isclose(actual, expected, atol=1e-5).float().mean() > 0.9
    assert not model.means.weight.grad[-1].any()
    assert_close(torchq.convert(model)(*call), trained)
    assert model.sums.matrix is model.words.matrix


@pytest.mark.parametrize("capture", conversions({n: CAPTURES[n] for n in ("script", "export")}))
def test_a_prepared_model_can_be_captured(capture):
    model, call = torchq.prepare_qat(Model()).eval(), example(count=20, bags=6)
    assert_close(capture(model, example())(*call), model(*call))


def test_training_keeps_gradients_sparse():
    layer = torchq.prepare_qat(nn.EmbeddingBag(30, 32, sparse=True))
    layer(torch.tensor([[1, 4]])).sum().backward()
    assert layer.weight.grad.coalesce().indices().tolist() == [[1, 4]]


def test_onnx_stores_the_codes(tmp_path):
    import onnx

    onnxruntime = pytest.importorskip("onnxruntime")

    overrides = {"means": FOUR_BITS, "maxima": torchq.Weights("uint8", offsets=True)}
    model, path = torchq.quantize_model(Model(), overrides=overrides).eval(), tmp_path / "bags.onnx"
    torchq.onnx.export(model, example(), path, dynamic_shapes=ANY_SIZES)
    onnx.checker.check_model(path, full_check=True)
    tables = [each for each in onnx.load(path).graph.initializer if each.name.endswith("codes")]
    assert [
        each.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8) for each in tables
    ] == [True] * 3
    session = onnxruntime.InferenceSession(path)
    for call in (example(), example(count=20, bags=6)):
        feed = {each.name: t.numpy() for each, t in zip(session.get_inputs(), call, strict=True)}
        assert_close(torch.from_numpy(session.run(None, feed)[0]), model(*call))
