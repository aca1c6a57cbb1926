"""Quantized attention against torch's, given the same values for its weights."""

import copy
import random

import pytest
import torch
from support import conversions
from tiny_models import relative_error
from torch import nn

import torchq

WEIGHTS_ALONE = torchq.Recipe()


def with_twin(source):
    ours = torchq.quantize_model(copy.deepcopy(source), WEIGHTS_ALONE)
    with torch.no_grad():
        for name, parameter in source.named_parameters():
            path = name.replace("_weight", ".weight") if name[0] in "qkv" else name
            owner, _, role = path.rpartition(".")
            parameter.copy_(getattr(ours.get_submodule(owner), role))
    return ours, source


@pytest.mark.parametrize("seed", range(60))
def test_any_options_give_torchs_results_and_gradients(device, seed):
    rng = random.Random(seed)
    flags = ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    options = {flag: rng.random() < 0.5 for flag in flags}
    options |= rng.choice([{}, {"kdim": 5, "vdim": 9}])
    source = nn.MultiheadAttention(12, 3, dropout=0.5, device=device, **options).eval()
    for parameter in source.parameters():
        nn.init.normal_(parameter, std=0.3)
    layers, batch = with_twin(source), rng.choice([(), (1,), (2,)])

    def sequence(length, width):
        shape = (*batch, length) if options["batch_first"] else (length, *batch)
        return torch.randn(*shape, width, device=device, requires_grad=True)

    boolean = rng.random() < 0.5

    def mask(*shape):
        noise = torch.randn(shape, device=device)
        noise[..., 0] = 0
        return rng.choice([None, noise > 0 if boolean else noise])

    inputs = sequence(4, 12), sequence(6, source.kdim), sequence(6, source.vdim)
    keywords = {
        "attn_mask": mask(*rng.choice([(), (3 * max(batch, default=1),)]), 4, 6),
        "key_padding_mask": mask(*batch, 6),
        "need_weights": rng.random() < 0.5,
        "average_attn_weights": rng.random() < 0.5,
    }
    results = []
    for layer in layers:
        output, weights = layer(*inputs, **keywords)
        results.append((output, weights, torch.autograd.grad(output.square().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_applies_in_training_alone(need_weights):
    layer, x = torchq.quantize_model(nn.MultiheadAttention(8, 2, 0.5)), torch.randn(5, 8)
    for training in (True, False):
        first, second = (layer.train(training)(x, x, x, None, need_weights)[0] for _ in range(2))
        assert torch.equal(first, second) != training


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"is_causal": True}, "attn_mask"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, "boolean or floating"),
        ({"attn_mask": torch.ones(1, 5)}, "attn_mask"),
        ({"key_padding_mask": torch.ones(5, 2)}, "key_padding_mask"),
        ({"key_padding_mask": torch.ones(2, 1)}, "key_padding_mask"),
    ],
)
def test_a_mask_that_torch_refuses_is_refused(keywords, message):
    layer, x = torchq.quantize_model(nn.MultiheadAttention(8, 2)), torch.randn(5, 2, 8)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        layer(x, x, x, **keywords)


@pytest.mark.parametrize("convert", conversions({"eager": None, "script": "script"}))
@pytest.mark.filterwarnings("ignore:.*nested")
def test_a_whole_transformer_calls_the_quantized_layers(convert):
    source = nn.Transformer(32, 4, 1, 1, 64, batch_first=True).eval()
    model = torchq.quantize_model(copy.deepcopy(source))
    model = torch.jit.script(model) if convert else model
    x, y = torch.randn(2, 5, 32), torch.randn(2, 3, 32)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(3),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    results = []
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            results.append(model(x, y, **masks))
    torch.testing.assert_close(*results)
    assert 0 < relative_error(results[0], source(x, y, **masks)) < 0.02
