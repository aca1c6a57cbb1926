"""Drafts of each kind save steps, and leave the text as it would have been."""

import json
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_decoders import SIZES, VOCABULARY, floating, fused, hf, text
from transformers.modeling_layers import MtpModel

import torchq
from benchmarks.models.tiny_configs import build
from torchq._integrations.transformers.fusing import generate as loops
from torchq._integrations.transformers.fusing.decoding import Decoding
from torchq._integrations.transformers.fusing.heads import Heads
from torchq.transformers import TorchQConfig

PLAIN = {"prompt_lookup_num_tokens": 0}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 3, "v_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
WITH_HEADS = {"Glm4MoeForCausalLM": {"head_dim": 32}, "DeepseekV3ForCausalLM": LATENT}


@contextmanager
def counted_steps():
    """The loop asks this after each step, once it has anything of the caller's to call."""
    with mock.patch.object(Decoding, "has_changed", return_value=False) as asked:
        yield asked


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_drafts_save_steps_where_the_text_repeats_its_prompt(model_type):
    def steps(**options):
        # The text is made to follow the prompt, whatever the model's logits are.
        def follow(tokens, scores):
            return torch.full_like(scores, -torch.inf).index_fill(1, tokens[0, -20], 0)

        with counted_steps() as asked:
            model.generate(prompt, max_new_tokens=90, logits_processor=[follow], **options)
        return asked.call_count

    model = fused(torchq.quantize_model(build(model_type)))
    model.generation_config.eos_token_id = None
    prompt = torch.randperm(VOCABULARY - 2)[None, :20] + 2
    assert steps(**PLAIN) == 90
    assert 45 <= steps(prompt_lookup_num_tokens=1) < 90
    # Only a stream drafts unasked.
    assert (steps() < 90) == (model_type == "llama")


def test_a_model_that_is_called_from_python_can_have_an_assistant_or_be_one():
    model, small = (fused(torchq.quantize_model(floating(), each)) for each in ("int8", "int4"))
    prompt = text(1, 6)
    expected = model.generate(prompt, max_new_tokens=40, **PLAIN)
    for hooked in (small, model):
        hooked.register_forward_hook(lambda *_: None)
        assert torch.equal(
            model.generate(prompt, max_new_tokens=40, assistant_model=small), expected
        )


def test_drafts_that_a_model_cannot_take_back_are_left_to_transformers():
    model, prompt = fused(torchq.quantize_model(floating("mistral"))), text(1, 4).repeat(1, 2)
    model.register_forward_hook(lambda *_: None)
    options = {"max_new_tokens": 9, "prompt_lookup_num_tokens": 3}
    with pytest.warns(UserWarning, match="went on without drafts, because .*hook"):
        first = model.generate(prompt, **options)
    with mock.patch.object(loops.native, "sample", side_effect=AssertionError):
        assert torch.equal(model.generate(prompt, **options), first)


def checkpoint_with_heads(folder, name, count, monkeypatch):
    """Saves a model whose last blocks are its heads, under the names that real ones have."""
    kind = getattr(hf, name)
    fields = SIZES | WITH_HEADS[name] | {"num_hidden_layers": 2 + count, "n_routed_experts": 4}
    fields |= {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "n_group": 1}
    kind(kind.config_class(**fields, topk_group=1, first_k_dense_replace=0)).save_pretrained(folder)
    tensors, width = load_file(folder / "model.safetensors"), SIZES["hidden_size"]
    for index in range(2, 2 + count):
        tensors[f"model.layers.{index}.eh_proj.weight"] = 0.1 * torch.randn(width, 2 * width)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"model.layers.{index}.{norm}.weight"] = torch.rand(width) + 0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "num_mtp_layers": count, "num_nextn_predict_layers": count}
    (folder / "config.json").write_text(json.dumps(config))
    patterns = [rf"model\.layers\.{index}.*" for index in range(2, 2 + count)]
    monkeypatch.setattr(kind, "_keys_to_ignore_on_load_unexpected", patterns)
    return kind.from_pretrained(folder, quantization_config=TorchQConfig("int8"))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", WITH_HEADS)
def test_heads_guess_what_they_would_from_the_whole_text(name, count, tmp_path, monkeypatch):
    model, prompt = fused(checkpoint_with_heads(tmp_path, name, count, monkeypatch)), text(1, 5)
    own, guesses = Heads.__call__, []

    def mostly_right(heads, texts):
        guesses.append((heads, texts, own(heads, texts)))
        # Every third guess is wrong, so that steps of each kind occur.
        following = expected[0, texts.shape[1] :][:count]
        return 50.0 * torch.eye(VOCABULARY)[(following + (len(guesses) % 3 == 0)) % VOCABULARY]

    expected = model.generate(prompt, max_new_tokens=130, **PLAIN)
    with mock.patch.object(Heads, "__call__", mostly_right), counted_steps() as asked:
        options = {"use_mtp": True, "logits_processor": [lambda _, scores: scores]}
        assert torch.equal(model.generate(prompt, max_new_tokens=130, **options), expected)
    assert asked.call_count < 130 and len(guesses) >= 4
    for heads, texts, logits in guesses:
        with torch.no_grad():
            states = model(texts[:, :-1], output_hidden_states=True).hidden_states[-1]
            positions = torch.arange(1, texts.shape[1])[None]
            cache = hf.cache_utils.MtpCache(config=model.config.get_mtp_config())
            whole = heads._heads(texts[:, 1:], states, None, positions, cache)[1][0]
        torch.testing.assert_close(logits, whole, rtol=0, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "repetition_penalty": 1.2}], ids=str)
def test_heads_are_read_once_and_run_in_the_engine(options, tmp_path, monkeypatch):
    monkeypatch.setattr(Decoding, "read", None)  # so the model must be streamed
    model = fused(checkpoint_with_heads(tmp_path, "Glm4MoeForCausalLM", 2, monkeypatch))
    prompt, options = text(1, 5), options | {"max_new_tokens": 20}
    torch.manual_seed(1)
    expected = model.generate(prompt, **options, **PLAIN)
    with mock.patch.object(
        MtpModel, "from_pretrained", side_effect=MtpModel.from_pretrained
    ) as read:
        for _ in range(2):
            torch.manual_seed(1)
            assert torch.equal(model.generate(prompt, use_mtp=True, **options), expected)
    assert read.call_count == 1
    for layer in loops.Heads(model, None)._heads.layers:
        assert layer.forward.graphs and layer.forward.cause is None


def test_an_unfused_model_can_use_its_heads(tmp_path, monkeypatch):
    model, prompt = (
        checkpoint_with_heads(tmp_path, "Glm4MoeForCausalLM", 1, monkeypatch),
        text(1, 5),
    )
    expected = model.generate(prompt, max_new_tokens=8)
    assert torch.equal(model.generate(prompt, max_new_tokens=8, use_mtp=True), expected)


def test_heads_that_a_checkpoint_lacks_are_an_error(tmp_path, monkeypatch):
    model = checkpoint_with_heads(tmp_path / "float", "Glm4MoeForCausalLM", 1, monkeypatch)
    model.save_pretrained(tmp_path / "quantized")
    model = fused(torchq.transformers.load(tmp_path / "quantized"))
    with pytest.raises(RuntimeError, match="MtpModel weights are missing"):
        model.generate(text(1, 5), max_new_tokens=4, use_mtp=True)
