"""`from_torch` converts the models that torch.ao has quantized, and `report` describes them."""

import copy
import pickle

import pytest
import torch
import torch.ao.quantization as ao
from support import assert_same_bits
from tiny_models import relative_error
from torch import nn

import torchq

if not hasattr(ao, "quantize_dynamic") or not hasattr(torch, "quantize_per_tensor"):
    pytest.skip("this torch has dropped its quantization", allow_module_level=True)
pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")

TOKENS = (torch.arange(30) * 7 % 50).view(5, 6)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bag = nn.Embedding(50, 32), nn.EmbeddingBag(50, 32, mode="sum")
        self.lstm = nn.LSTM(32, 24, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(48, 32)
        self.cells = nn.ModuleList(
            [nn.GRUCell(32, 32), nn.RNNCell(32, 32, nonlinearity="relu"), nn.LSTMCell(32, 32)]
        )
        self.norm, self.out = nn.LayerNorm(32), nn.Linear(32, 8, bias=False)

    def forward(self, tokens):
        x = self.gru(self.lstm(self.table(tokens))[0])[0].mean(1)
        x = x + self.bag(tokens.flatten(), torch.arange(0, tokens.numel(), tokens.size(1))) / 10
        x = self.cells[2](self.cells[1](self.cells[0](x), x))[0]
        return self.out(self.norm(x))


def dynamic(model, products="default_dynamic_qconfig", bags="float_qparams_weight_only_qconfig"):
    kinds = nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell
    choices = dict.fromkeys(kinds, getattr(ao, products))
    choices |= {
        nn.Embedding: ao.float_qparams_weight_only_qconfig,
        nn.EmbeddingBag: getattr(ao, bags),
    }
    return ao.quantize_dynamic(model, choices)


@pytest.mark.parametrize(
    "options",
    [(), ("per_channel_dynamic_qconfig", "float_qparams_weight_only_qconfig_4bit")],
    ids=["per tensor", "per channel and 4 bits"],
)
def test_the_codes_stay_and_the_model_needs_nothing_of_torch_ao(options, tmp_path):
    theirs = dynamic(Everything().eval(), *options)
    model, calls = copy.deepcopy(theirs), []
    with model.out.register_forward_hook(lambda *_: calls.append(1)):
        assert torchq.from_torch(model) is model
        assert relative_error(model(TOKENS), theirs(TOKENS)) < 0.03 and calls == [1]
    assert torch.equal(model.out.weight.int_repr(), theirs.out.weight().int_repr())
    for name, weight in theirs.lstm.get_weight().items():
        assert torch.equal(getattr(model.lstm, name).int_repr(), weight.int_repr())
        assert_same_bits(getattr(model.lstm, name).dequantize(), weight.dequantize())
    assert model.bag.weight.qtype == ("uint4" if options else "uint8")
    torch.testing.assert_close(model.table(TOKENS[0]), theirs.table(TOKENS[0]), rtol=0, atol=1e-5)

    pickled = pickle.dumps(model)
    assert b"torch.ao" not in pickled and b"qint" not in pickled
    torchq.save(model, tmp_path / "model.safetensors")
    loaded = torchq.load(Everything().eval(), tmp_path / "model.safetensors")
    assert_same_bits(loaded(TOKENS), model(TOKENS))


def test_float16_layers_become_float_ones_with_the_same_weights():
    theirs = dynamic(Everything().eval(), "float16_dynamic_qconfig")
    model = torchq.from_torch(copy.deepcopy(theirs))
    assert type(model.lstm) is nn.LSTM and type(model.out) is nn.Linear
    assert relative_error(model(TOKENS), theirs(TOKENS)) < 1e-4


def test_a_bag_goes_on_summing_and_says_so():
    theirs = dynamic(nn.Sequential(nn.EmbeddingBag(50, 32, mode="mean")))[0]
    expected = theirs(TOKENS)
    with pytest.warns(UserWarning, match="sums the bags .* mode is 'mean'"):
        torchq.from_torch(theirs)
    torch.testing.assert_close(theirs(TOKENS), expected, rtol=0, atol=1e-4)


def test_a_saved_bag_keeps_the_settings_that_it_had(tmp_path):
    def build():
        return nn.Sequential(nn.EmbeddingBag(50, 32, padding_idx=int(TOKENS[0, 0])))

    source = build()
    nn.init.normal_(source[0].weight)
    with pytest.warns(UserWarning, match="sums the bags"):
        torchq.save(ours := torchq.from_torch(dynamic(source)), tmp_path / "bag")
    with pytest.warns(UserWarning, match="was saved with (mode='sum'|padding_idx=None)"):
        assert torch.equal(torchq.load(build(), tmp_path / "bag")(TOKENS), ours(TOKENS))


def test_other_functions_point_to_from_torch(tmp_path):
    with pytest.raises(ValueError, match="from_torch"):
        torchq.save(dynamic(small()), tmp_path / "model")
    with pytest.warns(UserWarning, match="from_torch"):
        torchq.quantize_model(dynamic(small()))


def small():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


def by_fx(mapping, x):
    from torch.ao.quantization import quantize_fx

    prepared = quantize_fx.prepare_fx(small(), mapping, (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)


def test_a_dynamic_graph_with_a_fused_relu():
    x = torch.randn(3, 16)
    theirs = by_fx(ao.QConfigMapping().set_global(ao.default_dynamic_qconfig), x)
    expected = theirs(x)
    assert relative_error(torchq.from_torch(theirs)(x), expected) < 0.03


def test_other_models_get_the_route_and_stay_as_they_are():
    x = torch.randn(3, 16)
    eager = nn.Sequential(ao.QuantStub(), small(), ao.DeQuantStub())
    eager.qconfig = ao.get_default_qconfig()
    prepared = ao.prepare(eager)
    prepared(x)
    for model, cause in [
        (prepared, "still to be converted"),
        (ao.convert(prepared), "'0' is a static or custom Quantize"),
        (by_fx(ao.get_default_qconfig_mapping(), x), "calls quantize_per_tensor"),
    ]:
        mixed = nn.Sequential(model, dynamic(nn.Sequential(nn.Linear(4, 4))))
        expected = mixed(x)
        with pytest.raises(ValueError, match=f"{cause.replace('0', '0.0')}.*int8-static"):
            torchq.from_torch(mixed)
        assert_same_bits(mixed(x), expected)
    with pytest.raises(ValueError, match="found no layer"):
        torchq.from_torch(small())


def test_a_report_shows_torchs_own_layers():
    source = Everything().eval()
    theirs = dynamic(source, bags="float_qparams_weight_only_qconfig_4bit")
    report = torchq.report(theirs, source, TOKENS)
    assert "8 of 9 layers quantized" in repr(report) and 0 < report.output_error < 0.2
    schemes = {row.name: row.scheme for row in report.rows}
    assert schemes["lstm"] == "qint8 per tensor, by torch.ao"
    assert schemes["bag"] == "quint4x2 per channel, by torch.ao"
    assert report.bytes_before == sum(p.nbytes for p in source.parameters())
    ours = torchq.report(torchq.from_torch(theirs))
    assert report.bytes_after == pytest.approx(ours.bytes_after, rel=0.02)
