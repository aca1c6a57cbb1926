"""What a batch has in its padding changes nothing."""

import copy
from dataclasses import replace

import pytest
import torch
from tiny_transformers import build
from torch import nn

import torchq
from torchq import Activations, Recipe

# A convolution that rounded its input would take its scale from the padding too, in any call.
each_recipe = pytest.mark.parametrize(
    "recipe",
    [
        replace(Recipe.of("int4"), cpu_activations=None),
        Recipe(cpu_activations=Activations(static="minmax")),
    ],
    ids=["int4", "static"],
)


class Masked(nn.Module):
    def __init__(self, sort):
        super().__init__()
        self.sort, self.last = sort, nn.Linear(32, 32)
        self.first = {
            "convolution": nn.Conv1d(32, 32, 3, padding=1),
            "recurrent": nn.GRU(32, 32, batch_first=True),
            "recurrent, time first": nn.LSTM(32, 32),
        }.get(sort, nn.Linear(32, 32))

    def forward(self, x, attention_mask):
        if self.sort == "convolution":
            return self.last(self.first(x.mT).mT)
        if self.sort.endswith("time first"):
            y = self.first(x.transpose(0, 1))
            return self.last(y if self.sort == "time first" else y[0]).transpose(0, 1)
        return self.last(self.first(x)[0] if self.sort == "recurrent" else self.first(x))


def assert_same_results(source, recipe, *batches):
    first, *others = (
        torchq.quantize_model(copy.deepcopy(source), recipe, calibration=[batch]).state_dict()
        for batch in batches
    )
    for state in others:
        torch.testing.assert_close(state, first, rtol=0, atol=0)


@each_recipe
@pytest.mark.parametrize(
    "sort", ["linear", "time first", "convolution", "recurrent", "recurrent, time first"]
)
def test_padding_changes_nothing(sort, recipe):
    x, mask = torch.randn(6, 20, 32), torch.ones(6, 20, dtype=torch.long)
    mask[::2, 9:] = 0
    loud, first = x.clone(), 12 if sort == "convolution" else 9
    loud[::2, first:] = 100 * loud[::2, first:] + 50
    batches = (x, mask), (loud, mask), {"x": loud, "attention_mask": mask}
    assert_same_results(Masked(sort), recipe, *batches)


def test_padding_that_reaches_a_kept_position_counts():
    x, mask = torch.ones(1, 20, 32), (torch.arange(20) < 9)[None]
    x[:, 9] = 255
    model = torchq.quantize_model(Masked("convolution"), "int8-static", calibration=[(x, mask)])
    assert model.first.input_scale > 0.9


@each_recipe
@pytest.mark.parametrize("length", [5, 8])
@pytest.mark.parametrize("marks", ["decoder_attention_mask", "labels"])
def test_an_encoder_and_a_decoder_each_leave_out_their_own_padding(length, marks, recipe):
    kept = torch.arange(8) < torch.tensor([[8], [3], [6]])
    decoded = torch.arange(length) < torch.tensor([[2], [length], [3]])
    tokens, batches = torch.randint(1, 10, (2, 3, 8)), []
    for padding in (0, 7):
        answers = tokens[1, :, :length].where(decoded, padding)
        batch = {"input_ids": tokens[0].where(kept, padding), "attention_mask": kept.long()}
        batch["decoder_input_ids"] = answers
        batch[marks] = answers.where(decoded, -100) if marks == "labels" else decoded.long()
        batches.append(batch)
    assert_same_results(build("t5"), recipe, *batches)
