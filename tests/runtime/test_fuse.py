"""fuse on whole models: what it takes, what it keeps, and how it is copied and saved."""

import collections
import copy
import inspect
import io
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fused_models import Calls, assert_same, assert_served, mlp, step_counts, tiny_bert
from tiny_models import quantized_mixed, relative_error, tokens
from tiny_networks import Network, PooledBranch, images, quantized
from torch import nn

import torchq

pytestmark = pytest.mark.filterwarnings("error:torchq")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("recipe", ["int8", "int8-static", "int4"])
def test_a_network_takes_other_sizes_and_is_as_faithful_as_before(recipe):
    source = Network().eval()
    model = quantized(copy.deepcopy(source), recipe, images(16))
    fused = torchq.fuse(model, images(1))
    counts = step_counts(fused)
    assert (counts["Product"] + counts["Linear"], counts["Depthwise"], counts["MaxPool"]) == (
        9,
        1,
        1,
    )
    assert not torchq.report(fused).left_to_torch
    # The stem's input and the head's. The shortcut shares its rounding with the first layer.
    assert counts["Round"] == (2 if recipe == "int8-static" else 7)
    for x in (images(1), images(9), images(3, 65, 33), images(2, 100, 120)):
        exact = source(x)
        assert relative_error(fused(x), model(x)) < 0.02
        assert relative_error(fused(x), exact) < 1.3 * relative_error(model(x), exact) + 0.002
    assert len(fused.forward.graphs) == 1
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


def test_a_static_residual_is_not_clipped_on_a_brighter_image():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.first = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1)
            self.second = nn.Conv2d(16, 16, 3, padding=1)

        def forward(self, x):
            y = self.stem(x)
            return y + 0.1 * self.second(self.first(y).relu())

    source, x = Residual().eval(), images(4)
    model = quantized(copy.deepcopy(source), "int8-static", x)
    # The stem's input stays in its range, but its result doesn't.
    bright = torch.full_like(x, 3.0) * source.stem.weight[0].sum((1, 2)).sign().view(3, 1, 1)
    bright[..., :3, :3] = 3 * source.stem.weight[0].sign()
    assert source.stem(bright).max() > 1.5 * source.stem(x).max()
    exact = source(bright)
    error = relative_error(torchq.fuse(model, x)(bright), exact)
    assert error < 1.3 * relative_error(model(bright), exact)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("size", [3, 4])
def test_same_padding_in_a_depthwise_layer_is_fused(size):
    layers = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, size, padding="same", groups=16)
    model = quantized(nn.Sequential(*layers), "int8")
    fused, x = torchq.fuse(model, images()), images(3, 9, 11)
    assert relative_error(fused(x), model(x)) < 0.01 and step_counts(fused)["Depthwise"] == 1


def test_a_unet_has_one_graph_for_all_timesteps():
    import diffusers

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(
        8, block_out_channels=[32], layers_per_block=1, norm_num_groups=4, **blocks
    )
    model, x = quantized(unet, "int8"), images(1, 8, 8)
    fused = torchq.fuse(model)
    for timestep in (900, 800, 700):
        assert relative_error(fused(x, timestep).sample, model(x, timestep).sample) < 0.03
    assert relative_error(fused(x, 900).sample, model(x, 700).sample) > 0.03
    assert len(fused.forward.graphs) == 1


def test_a_bert_is_one_program_and_keeps_its_interface():
    import transformers

    model = tiny_bert()

    def batch(rows, length):
        mask = torch.arange(length) < torch.randint(1, length, (rows, 1))
        return {"input_ids": torch.randint(50, (rows, length)), "attention_mask": mask.long()}

    fused = torchq.fuse(model, transformers.BatchEncoding(batch(1, 9)))
    assert model.training and not fused.training and fused.config.hidden_size == 64
    counts = step_counts(fused)
    assert (counts["Product"], counts["Attention"], counts["RoundBlocks"]) == (12, 2, 8)
    assert len(fused.forward.graphs[0].programs) == 1
    assert type(fused) is type(model)
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)
    for given in (batch(1, 30), batch(5, 64), batch(2, 2)):
        actual = fused(**given)
        assert relative_error(actual.last_hidden_state, model.eval()(**given)[0]) < 5e-3
    assert len(fused.forward.graphs) == 1
    # Other arguments are another path through the model.
    ids = torch.randint(50, (3, 1))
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


def test_several_threads_get_the_bits_that_one_does():
    fused = torchq.fuse(quantized(Network(), "int8"), images())
    batches = [images(1 + i % 3, 60 + i, 70) for i in range(12)]
    torch.set_num_threads(1)
    expected = [fused(x) for x in batches]
    torch.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(fused, batches * 5), expected * 5))


def test_threads_may_make_the_first_calls_together():
    model, x = mlp(), torch.randn(3, 64)
    fused, barrier = torchq.fuse(model), threading.Barrier(4)

    def call(rows):
        barrier.wait()
        return fused(x[:rows])

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(call, [2, 3, 2, 3])), [model(x[:2]), model(x)] * 2)
    assert len(fused.forward.graphs) == 1


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_process_that_is_forked_during_a_capture_can_capture():
    entered, leave, parent = threading.Event(), threading.Event(), os.getpid()

    def waiting(layer, x):
        if os.getpid() == parent:
            entered.set()
            leave.wait()
        return layer(x)

    torch.set_num_threads(1)
    model, x = Calls(waiting), torch.randn(2, 8)
    fused = torchq.fuse(model)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fused, x)
        entered.wait()
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(20)
                assert_served(fused, model, x)
                status = 0
            finally:
                os._exit(status)
        leave.set()
    assert os.waitpid(child, 0)[1] == 0


def test_inference_mode_and_autocast():
    model, x = Calls(lambda layer, x: layer(x @ torch.eye(8))), torch.randn(3, 8)
    with torch.inference_mode():
        fused = torchq.fuse(model, x.clone())
        assert_served(fused, model, x.clone())
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="because it is under autocast"):
        torch.testing.assert_close(fused(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_of_16_bits_is_fused(dtype):
    model, x = mlp().to(dtype), torch.randn(5, 64, dtype=dtype)
    for fused in (
        torchq.fuse(model),
        torchq.fuse(copy.deepcopy(model).float(), x.float()).to(dtype),
    ):
        assert fused(x).dtype == dtype and relative_error(fused(x), model(x)) < 0.02
        assert all(row.fused for row in torchq.report(fused).rows if row.scheme)


def test_gradients_come_from_the_models_own_code():
    model, x = mlp(), torch.randn(2, 64, requires_grad=True)
    fused = torchq.fuse(model, x)
    with torch.enable_grad():
        assert not fused(x.detach()).requires_grad
        with pytest.warns(UserWarning, match="it needs gradients"):
            actual = torch.autograd.grad(fused(x).sum(), x)
        torch.testing.assert_close(actual, torch.autograd.grad(model(x).sum(), x))


def test_an_input_within_any_container_gets_its_gradient():
    model, x = Calls(lambda f, given: f(given["x"])), torch.randn(2, 8, requires_grad=True)
    with torch.enable_grad(), pytest.warns(UserWarning, match="it needs gradients"):
        assert torchq.fuse(model)(collections.UserDict(x=x)).requires_grad


def test_a_model_of_64_bits_keeps_its_precision():
    model = Calls(lambda f, x: (f(y := x * 3 + 1), y)).double()
    x = torch.randn(2, 8, dtype=torch.float64)
    torch.testing.assert_close(torchq.fuse(model)(x), model(x), rtol=1e-12, atol=0)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copied",
    [
        copy.copy,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        saved_and_loaded,
        torchq.fuse,
    ],
)
def test_a_copy_runs_its_own_modules(copied):
    model, x = mlp(), torch.randn(3, 64)
    expected, fused = model(x), torchq.fuse(model, x)
    del model
    fused(x)
    other = copied(fused)
    assert_same(other(x), expected)
    other._modules = {**other._modules, "2": nn.Tanh()}
    assert_same(other(x), expected.tanh())
    assert_same(fused(x), expected)
    del fused
    assert_same(other(x), expected.tanh())
    assert any(row.fused for row in torchq.report(other).rows)


def test_it_saves_as_the_model_would(tmp_path):
    model, ids = tiny_bert().eval(), torch.randint(50, (2, 7))
    state, expected = copy.deepcopy(model.state_dict()), model(ids)[0]
    fused = torchq.fuse(model, ids)
    del model
    fused(ids)
    torch.testing.assert_close(fused.state_dict(), state, rtol=0, atol=0)
    torchq.save(fused, tmp_path / "model.safetensors")
    assert torch.equal(
        torchq.load(tiny_bert().eval(), tmp_path / "model.safetensors")(ids)[0], expected
    )
    fused.save_pretrained(tmp_path / "folder")
    loaded = type(fused).from_pretrained(tmp_path / "folder", add_pooling_layer=False)
    assert torch.equal(loaded(ids)[0], expected)


def test_each_of_a_tokenizers_results_is_served_by_one_graph():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model = Calls(lambda layer, batch: layer(batch["input_ids"].float().expand(-1, 8)))
    fused = torchq.fuse(model)
    for count in (2, 3, 4):
        assert_served(fused, model, tokenizer(["b"] * count, return_tensors="pt"))
    assert len(fused.forward.graphs) == 1


def test_a_language_model_generates():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = quantized(transformers.LlamaForCausalLM(config), "int8")
    fused, options = torchq.fuse(model), {"output_logits": True, "return_dict_in_generate": True}
    counts = []
    for length in (5, 9):
        result = fused.generate(
            torch.randint(3, 50, (1, length)), min_new_tokens=4, max_new_tokens=4, **options
        )
        expected = model(result.sequences).logits[:, -5:-1]
        assert relative_error(torch.stack(result.logits, 1), expected) < 0.02
        counts.append(len(fused.forward.graphs))
    assert counts == [2, 2]


@pytest.mark.parametrize(
    "recorded",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=pytest.mark.torchscript),
        pytest.param(lambda model, x: torch.jit.script(model), marks=pytest.mark.torchscript),
    ],
    ids=["export", "strict export", "compile", "trace", "script"],
)
@pytest.mark.filterwarnings("error:While compiling")
def test_torchs_recorders_see_the_unfused_model(recorded):
    model, x, other = mlp(), torch.randn(3, 64), torch.randn(3, 64)
    expected, fused = model(other), torchq.fuse(model, x)
    del model
    fused(x)
    recording = recorded(fused, x)
    for _ in range(2):
        assert torch.equal(recording(other), expected)
        assert_same([fused(other), fused(other)], [expected] * 2)


def test_a_layer_may_read_a_slice_of_the_channels():
    model, x = Calls(lambda f, x: f(x[:, :8])), torch.randn(2, 11)
    torch.testing.assert_close(torchq.fuse(model, x)(x), model(x))


def test_misuse_is_named():
    model, x = Calls(lambda layer, x: layer(x)), torch.randn(2, 8)
    with pytest.warns(UserWarning, match="found no layer to speed up"):
        torchq.fuse(nn.Linear(8, 8), x)
    with pytest.raises(TypeError, match="a batch of example must be a tensor"):
        torchq.fuse(model, "text")
    with pytest.raises(ValueError, match="on the meta device"):
        torchq.fuse(copy.deepcopy(model).to("meta"), x)
    fused = torchq.fuse(model, x)
    with pytest.raises(RuntimeError, match="the weights have 8 columns, but the input has 5"):
        fused(torch.randn(2, 5))
    assert_served(fused, model, x[0])
