"""Every kind of layer, on each device, against the float layer with its decoded weights."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import torchq


def mixture():
    import transformers as hf

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 99}
    # Every expert is chosen, so that rounding can't change the choice.
    config = hf.MixtralConfig(**sizes, num_local_experts=2, num_attention_heads=8)
    return hf.MixtralModel(config), [torch.randint(99, (2, 9))]


def floats(*shape, count=1):
    return [torch.randn(shape) for _ in range(count)]


CASES = {
    "Linear": lambda: (nn.Linear(128, 40), floats(70, 128)),
    "Embedding": lambda: (nn.Embedding(30, 64), [torch.randint(30, (4, 5))]),
    "EmbeddingBag": lambda: (nn.EmbeddingBag(30, 64), [torch.randint(30, (4, 5))]),
    "Conv1d": lambda: (nn.Conv1d(32, 16, 3), floats(2, 32, 9)),
    "Conv2d": lambda: (nn.Conv2d(32, 16, 3), floats(2, 32, 6, 6)),
    "Conv3d": lambda: (nn.Conv3d(32, 16, 2), floats(2, 32, 4, 4, 4)),
    "ConvTranspose2d": lambda: (nn.ConvTranspose2d(32, 16, 3, 2), floats(2, 32, 4, 4)),
    "MultiheadAttention": lambda: (nn.MultiheadAttention(64, 4), floats(5, 2, 64, count=3)),
    "LSTM": lambda: (nn.LSTM(32, 64, 2, bidirectional=True), floats(5, 3, 32)),
    "GRU": lambda: (nn.GRU(32, 64), floats(5, 3, 32)),
    "RNNCell": lambda: (nn.RNNCell(32, 64), floats(3, 32)),
    "Experts": mixture,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("preset", ["int8", "int4", "nvfp4"])
@pytest.mark.parametrize("kind", CASES)
@torch.no_grad()
def test_a_layer_computes_with_its_decoded_weights(device, kind, preset, dtype):
    layer, inputs = CASES[kind]()
    recipe = replace(torchq.Recipe.of(preset), cpu_activations=None)
    layer = torchq.quantize_model(layer.eval().to(device), recipe)
    expected = torchq.dequantize_model(copy.deepcopy(layer).cpu())(*inputs)[0]
    moved = [x.to(device, dtype if x.is_floating_point() else None) for x in inputs]
    actual = layer.to(dtype)(*moved)[0]
    assert (actual.device.type, actual.dtype) == (device, dtype)
    # A GPU's float32 convolutions may use 10-bit mantissas.
    allowed = 0.02 if dtype == torch.bfloat16 else 2e-3 if actual.is_cuda else 1e-5
    assert (actual.cpu() - expected).norm() <= allowed * expected.norm()
