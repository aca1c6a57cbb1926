"""Tiny models for the tests of `fuse`, and ways to look into a fused one."""

from collections import Counter

import torch
from torch import nn

import torchq


class Calls(nn.Module):
    """Has one quantized layer, and a function for a `forward`."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, torchq.quantize_model(layer or nn.Linear(8, 8))

    def forward(self, *args, **kwargs):
        return self.function(self.layer, *args, **kwargs)


def float_mlp():
    return nn.Sequential(
        nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.LeakyReLU()), nn.Linear(64, 16)
    ).eval()


def mlp(recipe="int8"):
    return torchq.quantize_model(float_mlp(), recipe)


def tiny_bert():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    return torchq.quantize_model(transformers.BertModel(config, add_pooling_layer=False))


def step_counts(fused):
    programs = fused.forward.graphs[0].programs
    return Counter(type(step.kind).__name__ for program in programs for step in program)


def assert_same(actual, expected):
    """Allows for an input's code that a sum's last bit has moved by a step."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)


def assert_served(fused, model, *args, **kwargs):
    """Checks that a graph serves the call, with the model's result."""
    assert_same(fused(*args, **kwargs), model(*args, **kwargs))
    assert fused.forward.cause is None and fused.forward.graphs
