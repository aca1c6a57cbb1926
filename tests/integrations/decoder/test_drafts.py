"""Drafts of each kind save steps, and leave the text as it would have been."""

import copy
import json
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_decoders import SIZES, VOCABULARY, floating, fused, hf, text, using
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


def follow(tokens, scores):
    """Makes a text repeat its last 20 tokens, whatever the model's logits are."""
    return torch.full_like(scores, -torch.inf).index_fill(1, tokens[0, -20], 0)


def distinct_tokens():
    return torch.randperm(VOCABULARY - 2)[None, :20] + 2


@contextmanager
def counted_steps():
    """Gives a list with an item for each step, if the loop has anything of the caller's to call."""
    steps = []

    def note(decoding):
        planned = decoding._planned
        place = (planned, planned.stream.unread) if planned else decoding.cache.get_seq_length()
        if place not in steps[-1:]:
            steps.append(place)
        return False

    with mock.patch.object(Decoding, "has_changed", note):
        yield steps


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_drafts_save_steps_where_the_text_repeats_its_prompt(model_type):
    def steps(**options):
        with counted_steps() as counted:
            model.generate(prompt, max_new_tokens=90, logits_processor=[follow], **options)
        return len(counted)

    model = fused(torchq.quantize_model(build(model_type)))
    model.generation_config.eos_token_id = None
    prompt = distinct_tokens()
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


@pytest.mark.parametrize("family", ["mistral", "llama"])
def test_a_model_that_cannot_take_drafts_back_goes_without(family):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    changes = (
        {"rope_parameters": dynamic, "max_position_embeddings": 16} if family == "llama" else {}
    )
    model, prompt = (
        fused(torchq.quantize_model(floating(family, **changes))),
        text(1, 4).repeat(1, 2),
    )
    model.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="went on without drafts, because .*hook"):
        actual = model.generate(prompt, max_new_tokens=40, prompt_lookup_num_tokens=9)
    assert torch.equal(actual, model.generate(prompt, max_new_tokens=40))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"use_cache": False},
        {"num_beams": 2},
    ],
    ids=str,
)
def test_lookup_can_be_turned_off_in_any_call(options):
    model, prompt, texts = fused(torchq.quantize_model(floating())), text(1, 4), []
    for more in (PLAIN, PLAIN, {}):
        torch.manual_seed(0)
        output = model.generate(prompt, max_new_tokens=5, **options, **more)
        texts.append(getattr(output, "sequences", output))
    assert torch.equal(texts[1], texts[2])


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("length", [50, 51, 52])
def test_an_error_in_a_callback_leaves_no_draft_in_the_cache(model_type, length):
    def fail(tokens, _):
        if tokens.shape[1] == length:
            raise KeyError
        return torch.tensor([False])

    model, prompt = fused(torchq.quantize_model(build(model_type))), distinct_tokens()
    model._is_stateful, cache = False, hf.DynamicCache(config=model.config)
    options = {"logits_processor": [follow], "eos_token_id": None, "prompt_lookup_num_tokens": 9}
    with pytest.raises(KeyError):
        model.generate(prompt, max_length=99, stopping_criteria=[fail], **using(cache), **options)
    whole = prompt.repeat(1, 3)[:, :length]
    with torch.no_grad():
        actual = model(whole[:, -1:], **using(cache)).logits
        assert torch.equal(actual, model(whole).logits[:, -1:])


@pytest.mark.parametrize("length", [50, 51])
def test_a_change_to_the_model_ends_a_draft(length):
    def logits(**options):
        def change(tokens, scores):
            if tokens.shape[1] == length:
                model.model.norm.weight.mul_(2)
            return scores

        model = fused(copy.deepcopy(ordinary))
        options |= {"logits_processor": [follow, change], "return_dict_in_generate": True}
        return torch.stack(
            model.generate(prompt, max_length=70, output_logits=True, **options).logits
        )

    ordinary, prompt = torchq.quantize_model(floating()), distinct_tokens()
    assert torch.equal(logits(), logits(**PLAIN))


def test_peft_can_wrap_an_assistant_and_choose_an_adapter_for_beams():
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(torchq.quantize_model(floating()), config).eval()
    model, adapted, prompt = fused(torchq.quantize_model(floating())), fused(adapted), text(2, 5)
    actual = model.generate(prompt[:1], max_new_tokens=9, assistant_model=adapted)
    assert torch.equal(actual, model.generate(prompt[:1], max_new_tokens=9))
    options = {"max_new_tokens": 3, "num_beams": 2, "adapter_names": ["default", "__base__"]}
    with pytest.warns(UserWarning, match="hook"):
        assert adapted.generate(prompt, **options).shape == (2, 8)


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
    with mock.patch.object(Heads, "__call__", mostly_right), counted_steps() as counted:
        options = {"use_mtp": True, "logits_processor": [lambda _, scores: scores]}
        assert torch.equal(model.generate(prompt, max_new_tokens=130, **options), expected)
    assert len(counted) < 130 and len(guesses) >= 4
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
