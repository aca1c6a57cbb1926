"""Layers under a thin wrapper or a weight norm are quantized as the plain ones are."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits
from tiny_models import relative_error
from torch import nn
from torch.nn.utils import parametrizations

import torchq

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")


class ScaledEmbedding(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * self.gain().to(self.weight.dtype)

    def gain(self):
        return torch.tensor(self.embedding_dim**0.5)


class CausalConvolution(nn.Conv1d):
    def forward(self, x, gain=1.0):
        return super().forward(F.pad(gain * x.mT, (2, 0))).mT


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = ScaledEmbedding(50, 64), CausalConvolution(64, 64, 3)
        self.new = parametrizations.weight_norm(nn.Conv1d(7, 8, 3, padding=1), dim=2)
        self.old = nn.utils.weight_norm(nn.Linear(64, 64))
        self.head = nn.Linear(64, 50, bias=False)
        self.head.weight = self.table.weight
        # torch can't copy the hook's first result, which is part of a graph.
        self.old.weight = self.old.weight.detach()

    def forward(self, tokens):
        return self.head(self.old(self.new(self.mix(self.table(tokens), gain=0.1))))


TOKENS = (torch.arange(28) * 3 % 50).view(4, 7)


def quantized(source, recipe="int8", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return torchq.quantize_model(copy.deepcopy(source), recipe, **options)


@pytest.mark.parametrize("recipe", ["int8", "int8-static"])
def test_they_are_quantized_reported_and_restored(recipe):
    source = Wrapped()
    model = quantized(source, recipe, calibration=[TOKENS])
    assert [name for name, p in model.named_parameters() if p.ndim > 1] == []
    assert isinstance(model.table, ScaledEmbedding) and model.head.matrix is model.table.matrix
    report = torchq.report(model, source, TOKENS)
    assert all(0 < row.output_error < 0.02 for row in report.rows) and len(report.rows) == 5
    assert report.output_error < 0.04

    torchq.dequantize_model(model)
    assert type(model.mix) is CausalConvolution and model.head.weight is model.table.weight
    assert list(model.state_dict()) == list(source.state_dict())
    assert relative_error(model(TOKENS), source(TOKENS)) < 0.03


def test_calibration_sees_the_input_inside_the_wrapper():
    layer, x = CausalConvolution(64, 64, 3), torch.rand(2, 9, 64)
    model = quantized(layer, "int8-static", calibration=[{"x": x, "gain": 10.0}])
    assert model.input_scale == pytest.approx(10 * x.max() / 255)


def test_they_are_saved_pickled_and_exported(tmp_path):
    model = quantized(Wrapped(), "int4")
    torchq.save(model, tmp_path / "model.safetensors")
    torch.save(model, tmp_path / "model.pt")
    with torch.device("meta"):
        empty = Wrapped()
    for again in (
        torchq.load(empty, tmp_path / "model.safetensors"),
        torch.load(tmp_path / "model.pt", weights_only=False),
        copy.deepcopy(model),
        torch.export.export(model, (TOKENS,)).module(),
    ):
        assert_same_bits(again(TOKENS), model(TOKENS))


def test_a_failure_leaves_the_norms_as_they_were():
    model = Wrapped()
    expected, names = model(TOKENS), list(model.state_dict())
    with pytest.raises(IndexError):
        torchq.quantize_model(model, calibration=[TOKENS + 50])
    assert list(model.state_dict()) == names
    model.old.weight_g.data *= 2
    model.old.bias.data *= 2
    torch.testing.assert_close(model(TOKENS), 2 * expected)


def test_a_row_of_zeros_survives_the_return_of_its_norm():
    layer = parametrizations.weight_norm(nn.Linear(8, 3))
    layer.parametrizations.weight.original0.data[1] = 0
    weight = torchq.dequantize_model(quantized(layer)).weight
    assert weight.isfinite().all() and not weight[1].any()


@pytest.mark.parametrize("change", [torchq.quantize_model, torchq.prepare_qat])
@pytest.mark.filterwarnings("ignore:torchq.*stay floating")
def test_a_state_in_which_they_were_floating_loads_as_it_was_stored(change, tmp_path):
    source = Wrapped()
    torchq.save(source, tmp_path / "model.safetensors")
    for load in (
        lambda model: model.load_state_dict(source.state_dict()),
        lambda model: torchq.load(model, tmp_path / "model.safetensors"),
    ):
        model = change(Wrapped())
        with pytest.warns(UserWarning, match="floating again"):
            load(model)
        assert_same_bits(model(TOKENS), source(TOKENS))
        assert model.head.weight is model.table.weight


@pytest.mark.filterwarnings("ignore:torchq.*stay floating")
def test_training_keeps_the_norms_and_its_own_state_loads():
    model, twin = torchq.prepare_qat(Wrapped(), "int4"), torchq.prepare_qat(Wrapped(), "int4")
    twin.load_state_dict(model.state_dict())
    assert isinstance(twin.table, torchq.nn.qat.Embedding) and hasattr(twin.old, "weight_g")
    assert relative_error(torchq.convert(twin)(TOKENS), model(TOKENS)) < 2e-3
    assert isinstance(twin.mix, torchq.nn.Conv1d) and isinstance(twin.mix, CausalConvolution)


def test_a_batch_norm_is_not_folded_through_a_wrapper():
    class Shifted(nn.Conv1d):
        def forward(self, x):
            return super().forward(x) + 1

    model = torchq.convert(torchq.prepare_qat(nn.Sequential(Shifted(8, 8, 1), nn.BatchNorm1d(8))))
    assert type(model[1]) is nn.BatchNorm1d


class ReadsItsWeight(nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.weight.sum()


class ReadsItInAHelper(nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.total()

    def total(self):
        return sum(self.weight[i, i] for i in range(2))


class NamesItsBase(nn.Linear):
    def forward(self, x):
        return nn.Linear.forward(self, x)


class HasAnotherProduct(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return -F.conv1d(x, weight, bias)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (ReadsItsWeight(4, 4), "it has its own forward"),
        (ReadsItInAHelper(4, 4), "it has its own total"),
        (NamesItsBase(4, 4), "it has its own forward"),
        (HasAnotherProduct(4, 4, 1), "it has its own _conv_forward"),
        (parametrizations.weight_norm(ReadsItsWeight(4, 4)), "it has its own forward"),
        (parametrizations.spectral_norm(nn.Linear(4, 4)), "its weight is computed"),
    ],
)
def test_whatever_could_bypass_the_quantized_layer_stays_floating(layer, reason):
    names = list(layer.state_dict())
    with pytest.warns(UserWarning):
        torchq.quantize_model(layer)
    assert torchq.report(layer).rows[0].reason == reason and list(layer.state_dict()) == names


@pytest.mark.parametrize("name", ["Gemma3ForCausalLM", "BartForCausalLM", "FalconForCausalLM"])
def test_the_wrappers_of_transformers_and_their_tied_heads(name, tmp_path):
    import transformers as hf

    from torchq.transformers import TorchQConfig

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"decoder_layers": 1, "decoder_ffn_dim": 32, "scale_embedding": True}
    sizes |= {"num_attention_heads": 4}
    kind = getattr(hf, name)
    source = kind(kind.config_class(**sizes)).eval()
    source.save_pretrained(tmp_path / "float")
    model = kind.from_pretrained(tmp_path / "float", quantization_config=TorchQConfig("int8"))
    model.save_pretrained(tmp_path / "int8")
    loaded = kind.from_pretrained(tmp_path / "int8")
    assert [name for name, p in loaded.named_parameters() if p.ndim > 1] == []
    assert loaded.lm_head.matrix is loaded.get_input_embeddings().matrix
    assert_same_bits(loaded(TOKENS).logits, model(TOKENS).logits)
    assert relative_error(loaded(TOKENS).logits, source(TOKENS).logits) < 0.05


def test_layoutlm_adds_in_place_to_what_it_looked_up_in_a_weight():
    from transformers import LayoutLMv3Config, LayoutLMv3Model

    sizes = {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    source = LayoutLMv3Model(LayoutLMv3Config(**sizes, visual_embed=False)).eval()
    boxes = torch.randint(100, (*TOKENS.shape, 4)).sort().values
    model = quantized(source)
    assert isinstance(model.encoder.rel_pos_bias, torchq.nn.Linear)
    assert relative_error(model(TOKENS, bbox=boxes)[0], source(TOKENS, bbox=boxes)[0]) < 0.02
