"""A token's logits are the same bits however it is batched, padded, drafted or threaded."""

import copy
import warnings

import pytest
import torch
from support import ISAS
from tiny_decoders import FAMILIES, floating, fused, text

import torchq
from benchmarks.models.tiny_configs import build, inputs_for

RECORDED = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}


def logits_of(model, tokens, mask=None, count=6, **options):
    mask = torch.ones_like(tokens) if mask is None else mask
    options = RECORDED | {"max_new_tokens": count, "prompt_lookup_num_tokens": None} | options
    torch.manual_seed(0)
    result = model.generate(tokens, attention_mask=mask, **options)
    return result.sequences[0], torch.stack(result.logits)[:, 0]


def assert_same_bits(model, length=70, paddings=(1, 64, 205)):
    prompt = text(1, length)
    whole, alone = logits_of(model, prompt, prompt_lookup_num_tokens=0)
    for padding, sequences in zip(paddings, (2, 5, 3), strict=False):
        tokens = text(sequences, padding + length)
        mask = torch.ones_like(tokens)
        tokens[0, padding:], mask[0, :padding] = prompt[0], 0
        assert torch.equal(logits_of(model, tokens, mask)[1], alone), padding
    assert torch.equal(logits_of(model, whole[None, :-1], count=1)[1][0], alone[-1])
    assert torch.equal(logits_of(model, prompt, prefill_chunk_size=23)[1], alone)
    torch.set_num_threads(3 if torch.get_num_threads() == 1 else 1)
    assert torch.equal(logits_of(model, prompt)[1], alone)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    assert_same_bits(fused(torchq.quantize_model(floating(family).bfloat16())))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    "recipe", ["int8", "int4", "int5", "w4a16", "nf4", "fp8", "nvfp4", "rot3", "rot4"]
)
def test_each_recipe_on_each_instruction_set(recipe, isa):
    torchq._library.native.use_isa(isa)
    assert_same_bits(fused(torchq.quantize_model(floating(), recipe)), paddings=[11])


@pytest.mark.parametrize("cache", [None, "int8"])
def test_a_text_of_several_parts_and_passes(cache):
    model = torchq.quantize_model(floating(num_hidden_layers=1, max_position_embeddings=4096))
    assert_same_bits(fused(model, cache=cache), length=2300, paddings=[100])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "model_type", ["qwen3_5_text", "granitemoehybrid", "lfm2", "gemma4", "gpt2", "deepseek_v3"]
)
def test_other_architectures(model_type, dtype):
    assert_same_bits(fused(torchq.quantize_model(build(model_type).to(dtype))), 30, [1, 65])


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_a_source_text_alone_and_beside_a_longer_one(model_type):
    model = fused(torchq.quantize_model(build(model_type, "seq2seq")))
    inputs = inputs_for(model, [20, 120])
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    alone = logits_of(model, tokens[:1, mask[0].bool()])[1]
    assert torch.equal(logits_of(model, tokens, mask)[1], alone)


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_5_text", "granitemoehybrid"])
def test_drafts_change_nothing(model_type, samples, monkeypatch):
    ordinary = build(model_type)
    model = fused(torchq.quantize_model(copy.deepcopy(ordinary)))
    similar = fused(torchq.quantize_model(ordinary, "int5"))
    unrelated = fused(torchq.quantize_model(build("lfm2")))
    prompt = text(1, 5).repeat(1, 4)
    options = {"count": 150, "do_sample": samples, "repetition_penalty": 0.6}
    options |= {"temperature": 0.3} if samples else {}
    expected = logits_of(model, prompt, prompt_lookup_num_tokens=0, **options)
    for drafts in (
        {},
        {"prompt_lookup_num_tokens": 7},
        {"assistant_model": similar},
        {"assistant_model": unrelated},
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "torchq")
            actual = logits_of(model, prompt, **drafts, **options)
        assert all(map(torch.equal, actual, expected)), drafts
