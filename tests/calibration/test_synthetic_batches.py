"""calibration="auto", which makes its own batches."""

import copy

import pytest
import torch
from tiny_models import relative_error
from tiny_transformers import build, hf, output
from torch import nn

import torchq
from torchq._calibration.synthetic_batches import synthetic_batches
from torchq.transformers import TorchQConfig

pytestmark = pytest.mark.xdist_group("transformers")


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
@pytest.mark.filterwarnings("error:torchq")
def test_a_model_of_transformers_needs_nothing_and_nothing_else_changes(name):
    source = build(name).train()
    model, state = copy.deepcopy(source), torch.get_rng_state()
    torchq.quantize_model(model, "int4", calibration="auto")
    assert torch.equal(torch.get_rng_state(), state) and all(m.training for m in model.modules())
    assert getattr(model, "generation_config", 0) == getattr(source, "generation_config", 0)
    assert getattr(model.config, "use_cache", 0) == getattr(source.config, "use_cache", 0)
    blind = torchq.quantize_model(copy.deepcopy(source), "int4")
    errors = [relative_error(output(m.eval()), output(source.eval())) for m in (model, blind)]
    assert errors[0] < errors[1]


def test_a_language_model_writes_by_its_own_distribution():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=4, num_hidden_layers=1, **sizes))
    shares = torch.tensor([0.1, 0.6, 0.3, 0.0])
    model.lm_head = nn.Linear(32, 4)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = shares.log()
    model.generation_config.update(repetition_penalty=9.0, suppress_tokens=[1])
    tokens = torch.cat([batch["input_ids"][:, 2:] for batch in synthetic_batches(model, None)])
    found = tokens.flatten().bincount(minlength=4) / tokens.numel()
    torch.testing.assert_close(found, shares, rtol=0, atol=0.02)
    assert type(model.lm_head) is nn.Linear


def test_loading_gives_the_same_model_and_the_config_keeps_the_record(tmp_path):
    source = build("llama")
    source.save_pretrained(tmp_path / "float")
    choices = {"calibration": "auto", "overrides": {"*.k_proj": torchq.Weights("int5", 32)}}
    config = TorchQConfig("int4", **choices)
    model = type(source).from_pretrained(tmp_path / "float", quantization_config=config)
    assert torch.equal(output(model), output(torchq.quantize_model(source, "int4", **choices)))
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder)
        model = type(source).from_pretrained(folder)
        record = hf.AutoConfig.from_pretrained(folder).quantization_config["quantized_with"]
        assert (record["recipe"], record["calibration"]) == ("int4", "auto")
        assert [(name, how["qtype"]) for name, how in record["overrides"]] == [("*.k_proj", "int5")]


def test_noise_is_like_the_example_and_keeps_what_gives_it_structure():
    kept = {
        "mask": torch.tensor([[1, 1, 0], [1, 0, 0]]),
        "ones": torch.ones(2, 3),
        "offsets": torch.tensor([0, 2, 5]),
        "flag": torch.tensor([True, False]),
    }
    example = kept | {"x": 5 + 2 * torch.randn(2, 3, 64, 64).half(), "ids": torch.tensor([9, 3, 7])}
    batches = synthetic_batches(nn.Identity(), example)
    torch.testing.assert_close(synthetic_batches(nn.Identity(), example), batches, rtol=0, atol=0)
    x, ids = (torch.cat([batch[name] for batch in batches]) for name in ("x", "ids"))
    assert x.dtype == torch.half and abs(x.mean() - 5) < 0.3 and abs(x.std() - 2) < 0.1
    assert ids.unique().tolist() == list(range(3, 10))
    assert all(torch.equal(batches[-1][name], tensor) for name, tensor in kept.items())


def test_batch_norms_steer_noise_to_what_the_network_was_trained_on():
    def block(inputs):
        return nn.Conv2d(inputs, 32, 3, bias=False), nn.BatchNorm2d(32, momentum=None), nn.ReLU()

    source = nn.Sequential(*block(3), *block(32), nn.Conv2d(32, 8, 1))
    x = 30 * torch.randn(32, 3, 12, 12)
    source(x)
    model = torchq.quantize_model(
        copy.deepcopy(source.eval()), "int8-static", calibration="auto", example=0 * x[:8]
    )
    assert relative_error(model[1:](source[0](x)), source(x)) < 0.05
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "auto"}, "can't tell what a Linear takes.*example="),
        ({"calibration": "auto", "example": torch.ones(2, 7)}, "failed on the batches.*shapes"),
        ({"calibration": "auto", "example": ()}, "example has no tensor"),
        ({"calibration": "some text"}, "or 'auto'.*tokenized"),
        ({"example": torch.ones(8)}, "serves only calibration='auto'"),
    ],
)
def test_it_says_what_to_pass_and_changes_nothing(options, message):
    layer = nn.Linear(8, 8)
    with pytest.raises((ValueError, TypeError), match=message):
        torchq.quantize_model(layer, **options)
    assert type(layer) is nn.Linear


TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
LLAMA = TINY | {"vocab_size": 20, "max_position_embeddings": 16}


@pytest.mark.filterwarnings("error:torchq")
def test_a_decoder_that_also_sees_is_shown_noise_and_its_reference_is_left_as_it_was():
    vision = hf.CLIPVisionConfig(**TINY, image_size=8, patch_size=4)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**LLAMA), image_token_index=19
    )
    source, tokens = hf.LlavaForConditionalGeneration(config).eval(), [[1, 19, 19, 19, 19, 5, 3]]
    example = {"input_ids": torch.tensor(tokens), "pixel_values": torch.randn(1, 3, 8, 8)}
    model = torchq.quantize_model(
        copy.deepcopy(source), "int4", calibration="auto", example=example
    )
    # Its tower is asked for hidden states, for which transformers adds hooks.
    first, second = (torchq.report(model, source, example).output_error for _ in range(2))
    assert first == second < 0.2


def test_a_decoder_that_classifies_needs_no_padding_token():
    model = hf.LlamaForSequenceClassification(hf.LlamaConfig(**LLAMA))
    assert isinstance(torchq.quantize_model(model, calibration="auto").score, torchq.nn.Linear)


def test_a_model_that_draws_random_numbers_leaves_the_state_and_is_compared_fairly():
    source = hf.ViTMAEModel(hf.ViTMAEConfig(**TINY, image_size=16, patch_size=4)).eval()
    x, state = torch.randn(2, 3, 16, 16), torch.get_rng_state()
    model = torchq.quantize_model(copy.deepcopy(source), calibration="auto")
    assert torchq.report(model, source, x).output_error < 0.05
    assert torch.equal(torch.get_rng_state(), state)
