"""max_bytes, which chooses each layer's width."""

import copy
import itertools
import re

import pytest
import torch
from tiny_decoders import floating, hf, text
from tiny_models import Mixed, relative_error, tokens
from torch import nn

import torchq
from torchq._calibration.knapsack import choose, choose_in_time
from torchq.transformers import TorchQConfig, fuse_decoder


def least_size(model, recipe, batch):
    with pytest.raises(ValueError, match="least possible size") as caught:
        torchq.quantize_model(model, recipe, calibration=[batch], max_bytes=1)
    return int(re.search(r"is ([\d,]+) bytes", str(caught.value))[1].replace(",", ""))


@pytest.mark.parametrize("recipe", ["int4", "int8-static"])
def test_the_file_fits_and_more_bytes_give_less_error(recipe, tmp_path):
    source, x, errors = Mixed(128).eval(), tokens(32), []
    least = least_size(source, recipe, x)
    for most in (least, int(1.4 * least), 100 * least):
        model = torchq.quantize_model(
            copy.deepcopy(source), recipe, calibration=[x], max_bytes=most
        )
        torchq.save(model, path := tmp_path / "model")
        assert path.stat().st_size <= most
        assert most > 2 * least or path.stat().st_size > 0.9 * most
        assert torch.equal(torchq.load(Mixed(128).eval(), path)(x), model(x))
        errors.append(relative_error(model(x), source(x)))
    assert errors[0] > errors[1] > errors[2]
    assert all(m.qtype == "int8" for m in model.modules() if isinstance(m, torchq.nn.Matrix))


class Branches(nn.Module):
    """Its layers are alike, and only what follows them tells them apart."""

    def __init__(self):
        super().__init__()
        self.faint = nn.Linear(256, 256)
        self.loud, self.pinned = copy.deepcopy(self.faint), copy.deepcopy(self.faint)

    def forward(self, x):
        return self.faint(x) + 8 * self.loud(x) + self.pinned(x)


class Sinking(Branches):
    """As in attention's values, the result depends most on a row that `faint` gets little of."""

    def forward(self, x):
        gains = torch.ones(len(x), 1).index_fill(0, torch.tensor(0), 500)
        return gains * self.faint(x / gains**2) + 4 * self.loud(x)


def test_a_large_gradient_counts_for_little_where_the_input_is_small():
    model, x = Sinking(), torch.randn(512, 256)
    del model.pinned
    torchq.quantize_model(model, calibration=[x], max_bytes=76_000)
    faint, loud = (int(layer.matrix.qtype[-1]) for layer in (model.faint, model.loud))
    assert 1 <= loud - faint <= 3


def test_bits_go_where_they_matter_and_overrides_hold():
    model, x = Branches(), torch.randn(512, 256)
    overrides = {"pinned": "nf4"}
    torchq.quantize_model(model, example=x, max_bytes=116_000, overrides=overrides)
    faint, loud = (int(layer.matrix.qtype[-1]) for layer in (model.faint, model.loud))
    assert 2 <= loud - faint <= 4 and model.pinned.matrix.qtype == "nf4"


def test_without_gradients_it_says_what_it_goes_by():
    model = Branches()
    model.register_forward_hook(lambda module, args, output: output.argmax(1))
    with pytest.warns(UserWarning, match="each layer's own error.*has no gradient"):
        torchq.quantize_model(model, calibration=[torch.randn(64, 256)], max_bytes=120_000)
    assert 100_000 < torchq.report(model).bytes_after < 120_000


def test_the_choice_is_close_to_the_best_there_is():
    sizes = [[n * bits for bits in (2, 3, 4, 5, 8)] for n in (10, 12, 7, 20, 9)]
    harms = [[k * 4.0**-bits for bits in (2, 3, 4, 5, 8)] for k in (1, 30, 5, 200, 0.2)]

    def total(table, picks):
        return sum(row[pick] for row, pick in zip(table, picks, strict=True))

    for spare in range(0, 360, 17):
        most, picks = 116 + spare, choose(sizes, harms, spare)
        fitting = (p for p in itertools.product(range(5), repeat=5) if total(sizes, p) <= most - 20)
        assert total(sizes, picks) <= most
        assert total(harms, picks) <= min((total(harms, p) for p in fitting), default=99)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.filterwarnings("error:torchq")
@torch.no_grad()
def test_a_decoder_of_mixed_widths_fuses(family, tmp_path):
    model, x = floating(family), text(4, 32)
    most = int(1.4 * least_size(model, "int4", x))
    torchq.quantize_model(model, "int4", calibration=[x], max_bytes=most).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size <= most
    assert len({m.qtype for m in model.modules() if isinstance(m, torchq.nn.Matrix)}) > 1
    expected = model(x).logits
    errors = (fuse_decoder(model)(x).logits - expected).norm(dim=2) / expected.norm(dim=2)
    # Rounding may send a token to another expert, which changes all of its logits.
    assert errors.quantile(0.9) < 0.03


@pytest.mark.parametrize("size", [0, -1, "88MB", True, float("nan")])
def test_a_size_must_be_a_positive_number(size):
    with pytest.raises(ValueError, match="max_bytes must be a positive number"):
        torchq.quantize_model(nn.Linear(8, 8), max_bytes=size)


class Pair(Branches):
    def forward(self, x):
        return self.loud(x), self.faint(x)


@pytest.mark.filterwarnings("ignore:torchq. calibration never called")
def test_layers_that_the_first_result_does_not_need_get_a_usual_width():
    model = torchq.quantize_model(Pair(), calibration=[torch.randn(512, 256)], max_bytes=130_000)
    widths = [int(layer.matrix.qtype[-1]) for layer in model.children()]
    assert min(widths) >= 4 and max(widths) <= 6


def test_the_size_counts_just_what_the_file_will_hold(tmp_path):
    class Stateful(nn.Sequential):
        def get_extra_state(self):
            return torch.ones(5000)

    assert 20_000 < least_size(Stateful(nn.Linear(8, 8)), "int4", torch.ones(1, 8)) < 23_000
    sizes = {"vocab_size": 61, "hidden_size": 64, "num_layers": 1, "num_heads": 2}
    config = hf.GPTNeoConfig(**sizes, attention_types=[[["global"], 1]])
    hf.GPTNeoModel(config).save_pretrained(tmp_path)
    # Its causal mask has 4 MB, but is not saved.
    request = TorchQConfig(calibration=[text(2, 16)], max_bytes=180_000)
    hf.AutoModel.from_pretrained(tmp_path, quantization_config=request).save_pretrained(
        tmp_path / "q"
    )
    assert 150_000 < (tmp_path / "q/model.safetensors").stat().st_size <= 180_000


def test_a_limit_on_time_keeps_slow_options_for_where_they_gain_most():
    sizes, losses = [[1, 2, 2]] * 4, [[9.0, 1.0, 1 - gain] for gain in (0.1, 0.9, 0.2, 0.8)]
    times = [[(1.0, 1.0), (1.0, 1.0), (2.0, 0.5)]] * 4
    assert choose_in_time(sizes, losses, 4, times, [8, 4]) == [2] * 4
    assert choose_in_time(sizes, losses, 4, times, [6, 4]) == [1, 2, 1, 2]
