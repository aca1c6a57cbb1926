"""quantize_model on small models."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn

import torchq


class LanguageModel(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embedding = nn.Embedding(50, 64, padding_idx=0)
        self.blocks = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))
        self.head = nn.Linear(64, 50, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        else:
            self.get_output_embeddings = lambda: self.head

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def quantized_names(model):
    kinds = (torchq.nn.Linear, torchq.nn.Embedding)
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


@pytest.mark.parametrize(("recipe", "error"), [("int8", 0.02), ("int4", 0.12), ("fp8", 0.05)])
@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_stored_as_an_embedding_and_keeps_its_input(device, recipe, error, tied):
    model, tokens = LanguageModel(tied).to(device), torch.randint(50, (4, 9), device=device)
    expected, weight = model(tokens).detach(), weakref.ref(model.head.weight)
    assert torchq.quantize_model(model, recipe) is model
    assert weight() is None
    assert quantized_names(model) == ["embedding", "blocks.0", "blocks.2", "head"]
    assert (model.head.matrix is model.embedding.matrix) == tied
    assert (model.head.weight.qtype, model.head.weight.scale.shape) == ("int8", (50, 2))
    x = torch.randn(3, 64, device=device)
    torch.testing.assert_close(model.head(x), x @ model.head.weight.dequantize().T)
    assert (model(tokens) - expected).norm() < error * expected.norm()


def test_the_last_layer_is_not_taken_for_a_head():
    model = torchq.quantize_model(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2)), "int4")
    assert model[1].weight.qtype == "uint4"


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("blocks", ["embedding", "head"]),
        (["*.2"], ["embedding", "blocks.0", "head"]),
        (["head"], ["blocks.0", "blocks.2"]),
    ],
)
def test_skipping_a_layer_leaves_those_tied_to_it(skip, expected):
    model = torchq.quantize_model(LanguageModel(True), skip=skip)
    assert quantized_names(model) == expected


def test_hooks_modes_and_shared_modules_carry_over():
    layer, calls = nn.Linear(8, 8).eval(), []
    bias = layer.bias
    layer.register_forward_hook(lambda *arguments: calls.append(1))
    model = torchq.quantize_model(nn.Sequential(layer, layer))
    model(torch.ones(8))
    assert model[0] is model[1] and model[0].bias is bias and len(calls) == 2
    assert not any(module.training for module in model[0].modules())
    assert isinstance(torchq.quantize_model(nn.Linear(2, 2)), torchq.nn.Linear)


def test_layers_that_do_more_than_ours_are_left_with_a_warning():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    layers = Doubling(4, 4), normed, nn.Embedding(4, 4, max_norm=1), nn.LazyLinear(4)
    with pytest.warns(UserWarning, match="no layer"):
        assert quantized_names(torchq.quantize_model(nn.Sequential(*layers))) == []


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_parent_that_reads_the_weights(device, mode):
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=device).eval()
    quantized, x = torchq.quantize_model(copy.deepcopy(model)), torch.randn(2, 5, 64, device=device)
    assert quantized_names(quantized) == ["self_attn.out_proj", "linear1", "linear2"]
    with mode():
        assert (quantized(x) - model(x)).norm() < 0.01 * model(x).norm()


@pytest.mark.parametrize("recipe", ["int8", "int4", "fp8"])
def test_a_meta_model_gets_the_shapes_of_a_real_one(recipe):
    with torch.device("meta"):
        empty = LanguageModel(True)
    models = [torchq.quantize_model(model, recipe) for model in (LanguageModel(True), empty)]
    real, meta = ({k: (v.shape, v.dtype) for k, v in m.state_dict().items()} for m in models)
    assert real == meta


def test_a_failure_names_the_layer_and_leaves_the_model_usable():
    model = LanguageModel(True)
    model.blocks[2].weight.data[0, 0] = math.inf
    with pytest.raises(ValueError, match=r"'blocks\.2'.*infinity"):
        torchq.quantize_model(model)
    assert model(torch.tensor([1])).shape == (1, 50)


def test_bad_arguments_change_nothing():
    model = LanguageModel(True)
    with pytest.raises(ValueError, match="'haed', which matches no"):
        torchq.quantize_model(model, skip=["haed"])
    with pytest.raises(ValueError, match="recipe must be"):
        torchq.quantize_model(model, "int9")
    with pytest.raises(TypeError, match="but got OrderedDict"):
        torchq.quantize_model(model.state_dict())
    assert quantized_names(model) == []
