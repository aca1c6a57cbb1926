"""fuse on whole models: what it takes, what it keeps, and what it refuses."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import quantized_mixed, relative_error, tokens
from tiny_networks import Network, PooledBranch, images, quantized
from torch import nn

import torchq
from torchq._fusion.steps import Kind

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


class Calls(nn.Module):
    """Has one quantized layer, and a function for a `forward`."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, torchq.quantize_model(layer or nn.Linear(8, 8))

    def forward(self, *args, **kwargs):
        return self.function(self.layer, *args, **kwargs)


@pytest.mark.parametrize("recipe", ["int8", "int8-static", "int4"])
def test_a_network_takes_other_sizes_and_is_as_faithful_as_before(recipe):
    source = Network().eval()
    model = quantized(copy.deepcopy(source), recipe, images(16))
    fused = torchq.fuse(model, images(1))
    counts = fused._step_counts()
    assert (counts[Kind.PRODUCT], counts[Kind.DEPTHWISE], counts[Kind.MAX_POOL]) == (9, 1, 1)
    assert fused._graphs[0].run.remaining == [torch.ops.aten.mean.dim]
    # The stem's input and the head's. The shortcut shares its rounding with the first layer.
    assert counts[Kind.ROUND] == (2 if recipe == "int8-static" else 7)
    for x in (images(1), images(9), images(3, 65, 33), images(2, 100, 120)):
        exact = source(x)
        assert relative_error(fused(x), model(x)) < 0.02
        assert relative_error(fused(x), exact) < 1.3 * relative_error(model(x), exact) + 0.002
    # Older releases of torch tell odd sizes from even ones in a strided layer.
    assert len(fused._graphs) in ({1} if torch.__version__ >= "2.13" else {1, 2})
    assert fused(images(0)).shape == (0, 10)


def test_a_residual_is_not_clipped_to_the_range_of_its_pool():
    model = quantized(PooledBranch(), "int8-static", x := images())
    assert relative_error(torchq.fuse(model, x)(x), model(x)) < 1e-3


def test_a_product_of_constants_can_be_captured_again():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
            self.token = nn.Parameter(torch.randn(1, 8))

        def forward(self, x):
            return self.first(x) + self.second(self.token)

    model, x = quantized(Shifted(), "int8"), torch.randn(3, 8)
    torch.testing.assert_close(torchq.fuse(model, x[None])(x), model(x))


def test_state_in_a_plain_attribute_is_not_silent():
    def remembering(layer, x):
        layer.last = layer(x) + getattr(layer, "last", 0)
        return layer.last

    with pytest.warns(UserWarning, match="sets its 'layer.last' as it runs"):
        torchq.fuse(Calls(remembering), torch.randn(2, 8))


def test_a_bert_is_one_program_and_keeps_its_interface():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model = torchq.quantize_model(transformers.BertModel(config, add_pooling_layer=False))

    def batch(rows, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
        return {"input_ids": torch.randint(50, (rows, length)), "attention_mask": mask.long()}

    fused = torchq.fuse(model, transformers.BatchEncoding(batch(1, 9)))
    assert model.training and not fused.training and fused.config.hidden_size == 64
    assert "1 programs (5 layer_norm, 8 round_blocks, 12 product, 2 attention)" in repr(fused)
    captured = len(fused._graphs)
    for given in (batch(1, 30), batch(5, 64), batch(2, 2)):
        actual = fused(given["input_ids"], attention_mask=given["attention_mask"])
        assert relative_error(actual.last_hidden_state, model.eval()(**given)[0]) < 5e-3
    assert len(fused._graphs) == captured
    # Other arguments are another path through the model.
    ids = batch(3, 1)["input_ids"]
    assert (
        relative_error(
            fused(ids, output_hidden_states=True).hidden_states[1],
            model(ids, output_hidden_states=True).hidden_states[1],
        )
        < 5e-3
    )


@pytest.mark.parametrize("recipe", ["int4", "nvfp4", "static"])
def test_what_it_does_not_recognise_runs_as_before(recipe):
    model = quantized_mixed(recipe)
    assert relative_error(torchq.fuse(model, tokens())(tokens(5)), model(tokens(5))) < 5e-3


def test_lora_adapters_stay_beside_their_layers():
    import peft

    base = torchq.quantize_model(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)))
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )
    x = torch.randn(5, 64)
    assert relative_error(torchq.fuse(model, x)(x), model.eval()(x)) < 5e-3


def test_each_branch_on_a_size_is_followed():
    def branching(layer, x):
        return layer(x) * (2 if len(x) == 1 else 3 if len(x) % 2 or len(x) > 9 else 4)

    model = Calls(branching)
    fused = torchq.fuse(model, torch.randn(4, 8))
    for rows in (4, 1, 3, 6, 10, 7):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(fused(x), model(x))


def test_writes_through_views_keep_their_meaning():
    def writing(layer, x):
        y = layer(x)
        view = y[:, :4]
        y.relu_()
        y[:, 0] = 7
        return view + 1, y

    model, x = Calls(writing), torch.randn(5, 8)
    torch.testing.assert_close(torchq.fuse(model, x)(x), model(x))


def test_a_value_that_is_read_twice_is_not_absorbed():
    model, x = Calls(lambda layer, x: ((y := layer(x)).relu() + x[:1], y + y)), torch.randn(5, 8)
    torch.testing.assert_close(torchq.fuse(model, x)(x), model(x))


def test_images_come_back_in_the_models_own_layout():
    def viewing(layer, x):
        y = layer(x)
        return (
            y,
            y.view(len(y), -1),
            y.as_strided((5,), (1,)),
            nn.functional.layer_norm(y, y.shape[-1:]),
        )

    model, x = Calls(viewing, nn.Conv2d(3, 8, 3)), images()
    actual = torchq.fuse(model, x)(x)
    torch.testing.assert_close(actual, model(x), atol=1e-4, rtol=1e-4)
    assert actual[0].is_contiguous()
    last = x.contiguous(memory_format=torch.channels_last)
    assert torchq.fuse(model.layer, x)(last).stride() == model.layer(last).stride()


def test_the_model_is_unchanged_and_its_codes_are_not_kept():
    model, x = quantized(Network(), "int8"), images()
    before = copy.deepcopy(model.state_dict())
    fused = torchq.fuse(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected, codes = fused(x), weakref.ref(model.second[0].matrix.codes)
    del model
    gc.collect()
    assert codes() is None
    assert torch.equal(fused(x), expected)
    # It can still be captured again, here for an input with another layout of arguments.
    assert torch.equal(fused(x=x), expected) and fused(images(1, 8, 8)).isfinite().all()


def test_a_packed_weight_that_a_later_call_needs_as_it_was_stored():
    model = Calls(lambda layer, x, tied=False: layer(x) @ layer.weight if tied else layer(x))
    x = torch.randn(2, 8)
    with pytest.raises(RuntimeError, match="fuse the model again, with this call as the example"):
        torchq.fuse(model, x)(x, True)
    torch.testing.assert_close(torchq.fuse(model, (x, True))(x, True), model(x, True))


def test_several_threads_get_the_bits_that_one_does():
    fused = torchq.fuse(quantized(Network(), "int8"), images())
    batches = [images(1 + i % 3, 60 + i, 70) for i in range(12)]
    torch.set_num_threads(1)
    expected = [fused(x) for x in batches]
    torch.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(fused, batches * 5), expected * 5))


def test_inference_mode_and_autocast():
    model, x = Calls(lambda layer, x: layer(x @ torch.eye(8))), torch.randn(3, 8)
    with torch.inference_mode(), torch.autocast("cpu"):
        actual = torchq.fuse(model, x.clone())(x)
    torch.testing.assert_close(actual, model(x))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return x


def test_a_layer_may_read_a_slice_of_the_channels():
    model, x = Calls(lambda f, x: f(x[:, :8])), torch.randn(2, 11)
    torch.testing.assert_close(torchq.fuse(model, x)(x), model(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Calls(lambda f, x: f(x) if x.sum() > 0 else x),
            r"depends on the values in a tensor \(in test_fuse.py, line",
        ),
        (
            lambda: Calls(lambda f, x: f(x[:, :3])),
            "tracing it raised RuntimeError: torchq: expected",
        ),
        (lambda: Calls(lambda f, x: (f(x), object())), "its result holds a object"),
        (Counting, "each call changes its 'calls'"),
    ],
)
def test_a_model_that_cannot_be_captured_says_why(make, message):
    with pytest.raises(RuntimeError, match=f"can't capture this model, because.*{message}"):
        torchq.fuse(make(), torch.randn(2, 8))


def test_misuse_is_named():
    model, x = Calls(lambda layer, x: layer(x)), torch.randn(2, 8)
    with pytest.warns(UserWarning, match="found no layer to speed up"):
        torchq.fuse(nn.Linear(8, 8), x)
    with pytest.raises(TypeError, match="a batch of example must be a tensor"):
        torchq.fuse(model, "text")
    with pytest.raises(ValueError, match="on the meta device"):
        torchq.fuse(copy.deepcopy(model).to("meta"), x)
    fused = torchq.fuse(model, x)
    for attempt in (fused.state_dict, lambda: pickle.dumps(fused)):
        with pytest.raises(RuntimeError, match="Save the unfused model"):
            attempt()
    with pytest.raises(RuntimeError, match="can't be moved or cast"):
        fused.half()
    with pytest.raises(RuntimeError, match="has no gradient"), torch.enable_grad():
        fused(x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="expected codes with 5 columns"):
        fused(torch.randn(2, 5))
    with pytest.raises(TypeError, match="takes an eager model"):
        torchq.fuse(fused, x)
    assert torch.equal(copy.deepcopy(fused).to("cpu").eval()(x), fused(x))
