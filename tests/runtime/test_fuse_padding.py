"""fuse leaves out the padding that nothing reads, and takes an image's padding into its layer."""

from dataclasses import replace

import pytest
import torch
import transformers
from fused_models import assert_served
from tiny_models import relative_error
from torch import nn

import torchq

pytestmark = pytest.mark.filterwarnings("error:torchq")

# With floating inputs, no last bit can move a code.
WEIGHTS_ONLY = replace(torchq.Recipe.of("int8"), cpu_activations=None)
SETTINGS = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
CONFIGS = {
    "bert": transformers.BertConfig(**SETTINGS),
    "modernbert": transformers.ModernBertConfig(
        **SETTINGS,
        bos_token_id=1,
        eos_token_id=2,
        cls_token_id=1,
        sep_token_id=2,
        local_attention=16,
    ),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class MaskedMean(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.encoder = transformers.AutoModel.from_config(config)

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask=attention_mask)[0]
        weights = attention_mask[..., None].expand(states.size()).float()
        return ((states * weights).sum(1) / weights.sum(1),)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    "build",
    [
        MaskedMean,
        transformers.AutoModelForSequenceClassification.from_config,
        transformers.AutoModel.from_config,
    ],
    ids=["mean", "classifier", "all tokens"],
)
def test_any_padding_gives_the_results_of_the_unfused_model(config, build):
    model = torchq.quantize_model(build(CONFIGS[config]).eval(), WEIGHTS_ONLY)
    fused = torchq.fuse(model)
    mask = (torch.arange(60) < torch.tensor([60, 20, 1, 33, 59] * 4)[:, None]).long()
    holes = mask * (torch.arange(60) % 7 != 3)
    for each in (mask, holes, mask.flip(1), torch.ones_like(mask)):
        batch = {"input_ids": torch.randint(3, 99, mask.shape), "attention_mask": each}
        assert relative_error(fused(**batch)[0], model(**batch)[0]) < 1e-4


@pytest.mark.parametrize(("groups", "second"), [(1, (1, 0, 0, 2)), (16, (2, 0, 0, 1))])
def test_two_paddings_both_go_into_the_convolution(groups, second):
    """Only a depthwise one takes padding that is uneven in all."""
    convolution = nn.Conv2d(16, 16, 3, stride=2, groups=groups)
    layers = nn.ZeroPad2d((0, 1, 2, 0)), nn.ZeroPad2d(second), convolution, nn.Conv2d(16, 16, 1)
    model = torchq.quantize_model(nn.Sequential(*layers).eval())
    fused = torchq.fuse(model)
    assert_served(fused, model, torch.randn(2, 16, 9, 12))
    assert not torchq.report(fused).left_to_torch
