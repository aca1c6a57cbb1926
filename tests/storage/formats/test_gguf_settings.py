"""Each setting that changes a result goes to and from GGUF, or is refused, or is told of."""

import copy
import json
import re
import socket
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection

import gguf
import pytest
import torch
import transformers as hf
from other_tools import (
    CORPUS,
    GPT_2,
    byte_tokenizer,
    llama_cpp,
    logits_in_llama_cpp,
    needs_llama_cpp,
)
from tiny_decoders import error, text
from tiny_gguf import PROMPT, ROTARY, build, edited, written
from tokenizers import pre_tokenizers

from torchq._cli.main import main
from torchq._storage.formats.gguf import preparing, reading
from torchq._storage.formats.notes import Notes
from torchq.transformers import load

pytestmark = pytest.mark.filterwarnings("error:torchq")

LONG_PROMPT = CORPUS[0][:1200]


def setting(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


@torch.no_grad()
def distance(path, model, prompt=PROMPT, context=0):
    tokens, logits = logits_in_llama_cpp(path, prompt, context)
    assert (tokens.numel() > 256) == (prompt is LONG_PROMPT)
    return error(logits, model(tokens).logits[0, -1])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return written(build("mistral"), tmp_path_factory.mktemp("llama"))


@needs_llama_cpp
@pytest.mark.parametrize(
    "changes",
    [
        {".attention.causal": False},
        {".rope.scaling.attn_factor": 1.5},
        {".rope.scaling.attn_factor": 1.5, ".rope.scale_linear": 3.0},
        {".rope.scaling.type": "longrope", ".rope.scaling.factor": 3.0},
    ],
)
def test_a_key_changes_the_loaded_model_as_it_changes_llama_cpp(changes, llama):
    path = edited(llama, changes)
    assert distance(path, load(path)) < 2e-3 < 0.1 < distance(path, load(llama))


@needs_llama_cpp
def test_rotary_factors_and_a_linear_scale_both_apply(llama):
    path = edited(llama, {".rope.scaling.factor": 3.0}, {"rope_freqs.weight": range(1, 33)})
    assert distance(path, load(path)) < 2e-3


@torch.no_grad()
def test_the_ramp_that_a_converter_states_is_used_though_llama_cpp_ignores_it(tmp_path):
    path = edited(written(model := build("yarn"), tmp_path), {".rope.scaling.yarn_beta_fast": 4.0})
    config = copy.deepcopy(model.config)
    config.rope_parameters["beta_fast"] = 4.0
    before = model(x := text(1, 60)).logits
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    assert (
        error(load(path)(x).logits, model(x).logits) < 1e-4 < 0.1 < error(model(x).logits, before)
    )


@needs_llama_cpp
def test_the_keys_that_are_passed_over_change_nothing_in_llama_cpp(tmp_path):
    model = build("qwen3", rope_parameters=ROTARY["yarn"])
    harmless = {
        ".attention.layer_norm_epsilon": 0.5,
        ".attention.max_alibi_bias": 0.0,
        ".attention.sliding_window": 4096,
        ".expert_count": 0,
        ".expert_shared_feed_forward_length": 64,
        ".pooling_type": 0,
        ".rope.scaling.finetuned": False,
        ".rope.scaling.yarn_attn_factor": 1.0,
        ".rope.scaling.yarn_ext_factor": 1.0,
        "general.tags": ["text-generation"],
        "publisher.quantized_on": "a Monday",
        "quantize.imatrix.chunks_count": 8,
        "tokenizer.ggml.padding_token_id": 2**32 - 1,
    }
    path = edited(written(model, tmp_path), harmless)
    assert distance(path, model) < 2e-3 and distance(path, load(path)) < 2e-3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {".attention.something_new": 1}),
        ("llama", {".attention.scale": 0.5}),
        ("llama", {".attention.max_alibi_bias": 8.0}),
        ("llama", {".attention.sliding_window": 16}),
        ("llama", {".rope.scaling.yarn_log_multiplier": 0.1}),
        ("yarn", {".rope.scaling.yarn_attn_factor": 1.5}),
        ("llama", {"fork.hadamard_size": 128}),
        ("qwen3", {".pooling_type": 3}),
        ("mixtral", {".expert_group_count": 2}),
        ("granite", {".rope.scaling.finetuned": False}),
        ("gemma3", {".attention.causal": False}),
        ("gemma3", {".rope.scaling.attn_factor": 2.0}),
        ("gpt_oss", {".rope.freq_base_swa": 50.0}),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(family, changes, tmp_path):
    path = edited(written(build(family), tmp_path), changes)
    with pytest.raises(ValueError, match=next(iter(changes)).rpartition(".")[2]):
        load(path)


SCALED_WINDOWS = {"full_attention": ROTARY["linear"], "sliding_attention": ROTARY["linear"]}
UNEVEN = ["full_attention", "sliding_attention"]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu', where llama.cpp always has 'silu'"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ("llama", {"rms_norm_eps": -1.0}, "epsilon is -1.0"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 4}, "don't divide"),
        ("granite", {"residual_multiplier": 0.0}, "residual_scale is 0.0"),
        ("qwen2", {"head_dim": 64}, "3 heads of 64 don't make up"),
        ("qwen2", {"rope_parameters": ROTARY["llama3"]}, "no rotary scaling like"),
        ("qwen3", {"rope_parameters": ROTARY["yarn"] | {"beta_fast": 4.0}}, "no rotary scaling"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "no place for 'model.layers.1.mlp.gate_proj"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "no place for 'model.layers.0.mlp.gate_proj"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping=5.0"),
        ("gemma3", {"is_causal": False}, "a sliding window, and its attention is not causal"),
        ("gemma3", {"layer_types": UNEVEN}, "don't repeat at a fixed period"),
        ("gemma3", {"rope_parameters": SCALED_WINDOWS}, "no rotary scaling like"),
        ("gpt_oss", {"swiglu_limit": 2.0}, "swiglu_limit=2.0"),
    ],
)
def test_an_attribute_that_llama_cpp_lacks_is_refused_before_any_work(
    family, changes, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        written(build(family, **changes), tmp_path)
    assert not list(tmp_path.iterdir())
    with torch.device("meta"):
        empty = build(family, **changes)
    with pytest.raises(ValueError, match=message):
        preparing.request_for(empty, byte_tokenizer(), "int4", Notes())


def test_an_attribute_that_transformers_adds_later_is_refused(tmp_path):
    class Config(hf.LlamaConfig):
        clip_qkv: float | None = None

    model = hf.LlamaForCausalLM(Config(**build().config.to_dict()))
    written(model, tmp_path)
    model.config.clip_qkv = 8.0
    with pytest.raises(ValueError, match=r"clip_qkv=8\.0"):
        written(model, tmp_path)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama3", "yarn", "yarn-with-another-ramp", "gemma3-linear"])
def test_llama_cpp_agrees_on_a_long_text(name, tmp_path):
    assert distance(written(model := build(name), tmp_path), model, LONG_PROMPT) < 5e-3


@needs_llama_cpp
@pytest.mark.parametrize("name", ["longrope", "phi3-long"])
def test_longrope_is_right_in_the_files_context_and_for_long_texts_in_a_longer_one(name, tmp_path):
    with pytest.warns(UserWarning, match="the context is 256 tokens and not 2048"):
        path = written(model := build(name), tmp_path)
    assert distance(path, model) < 2e-3 and distance(path, model, LONG_PROMPT, 2048) < 5e-3
    with torch.no_grad():
        assert error(load(path)(x := text(1, 300)).logits, model(x).logits) < 1e-3


@needs_llama_cpp
def test_llama_3s_factors_keep_their_context_through_a_second_export(tmp_path):
    again = written(load(written(model := build("llama3"), tmp_path)), tmp_path, "again")
    assert setting(again, "llama.context_length") == 2048
    assert distance(again, model, LONG_PROMPT) < 5e-3


@needs_llama_cpp
@pytest.mark.parametrize("family", ["mistral", "mixtral", "phi3", "qwen2"])
def test_the_context_ends_where_an_ignored_window_would_begin(family, tmp_path):
    second = {"use_sliding_window": True, "max_window_layers": 1} if family == "qwen2" else {}
    with pytest.warns(UserWarning, match="the context is 256 tokens and not 2048.*sliding window"):
        path = written(model := build(family, sliding_window=256, **second), tmp_path)
    assert setting(path, f"{setting(path, 'general.architecture')}.context_length") == 256
    assert distance(path, model) < 2e-3


@pytest.mark.parametrize(
    ("family", "rotary", "message"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, "no dynamic RoPE.*context of 2048"),
        ("gpt_oss", ROTARY["yarn"] | {"truncate": False}, "rounds the ends of YaRN's ramp"),
    ],
)
def test_angles_that_differ_only_on_long_texts_are_told_of_first(family, rotary, message, tmp_path):
    model = build(family, rope_parameters=rotary)
    preparing.request_for(model, byte_tokenizer(), "int4", notes := Notes())
    assert re.search(message, "\n".join(notes.new_lines()))
    with pytest.warns(UserWarning, match=message):
        loaded = load(written(model, tmp_path))
    with torch.no_grad():
        assert error(loaded(x := text(1, 300)).logits, model(x).logits) < 1e-3


def test_the_command_line_refuses_before_it_reads_a_weight(tmp_path):
    for part in (build(hidden_act="gelu"), byte_tokenizer()):
        part.save_pretrained(source := tmp_path / "float")
    (source / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match="hidden_act='gelu'"):
        main(["quantize", str(source), "--format", "gguf", "--out", str(tmp_path / "a.gguf")])


def stops_in_llama_cpp(path):
    log = llama_cpp("tokenize", "-m", path, "-p", "a", log=True)
    return sorted(map(int, re.findall(r"EOG token += (\d+)", log)))


def with_tokens(*names):
    (tokenizer := byte_tokenizer()).add_tokens(list(names), special_tokens=True)
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize("stops", [[2, 40, 41, 42], [40, 41, 601, 42, 43, 44, 602, 2]])
def test_llama_cpp_stops_at_each_of_the_models_stop_tokens(stops, tmp_path):
    tokenizer = with_tokens("<|eot_id|>", "<|eom_id|>") if 601 in stops else byte_tokenizer()
    (model := build()).generation_config.eos_token_id = stops
    path = written(model, tmp_path, tokenizer=tokenizer)
    assert stops_in_llama_cpp(path) == sorted(stops)
    assert sorted(load(path).generation_config.eos_token_id) == sorted(stops)


def test_stop_tokens_that_llama_cpp_would_go_past_are_refused(tmp_path):
    (model := build()).generation_config.eos_token_id = [2, 40, 41, 42, 43, 44, 45]
    with pytest.raises(ValueError, match=r"would not stop at the tokens \[45\]"):
        written(model, tmp_path)
    (tokenizer := byte_tokenizer()).eos_token = None
    with pytest.raises(ValueError, match="no eos token"):
        written(build(), tmp_path, tokenizer=tokenizer)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("names", "passed"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|python_tag|>"], ["<|python_tag|>"]),
        (["<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], []),
        (["<|return|>", "<|call|>", "<|end|>", "<|endoftext|>"], ["<|end|>"]),
        (["<end_of_turn>", "<eos>", "<|end|>", "<end_of_utterance>", "<EOT>", "[EOS]"], []),
    ],
)
def test_a_loaded_model_stops_where_llama_cpp_does_by_name(names, passed, llama):
    tokens = [*setting(llama, "tokenizer.ggml.tokens")[: -len(names)], *names]
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 608 - len(names)}
    model = load(path := edited(llama, changes))
    stops = sorted(model.generation_config.eos_token_id)
    assert stops == stops_in_llama_cpp(path)
    assert [tokens[n] for n in stops] == ["</s>", *(n for n in names if n not in passed)]


def defaults_of_llama_server(path):
    """Asks a server on a socket in a new folder, since the other programs' logs lose lines."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/llama.sock"
        command = ["llama-server", "-m", path, "--host", address, "-t", "1", "--no-warmup"]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            for _ in range(1200):
                time.sleep(0.05)
                assert server.poll() is None
                with closing(HTTPConnection("localhost")) as client, suppress(OSError):
                    client.sock = socket.socket(socket.AF_UNIX)
                    client.sock.connect(address)
                    client.request("GET", "/props")
                    if (reply := client.getresponse()).status == 200:
                        return json.load(reply)["default_generation_settings"]["params"]
            raise TimeoutError("llama-server did not start")
        finally:
            server.kill()
            server.wait()


SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.0, "repetition_penalty": 1.25}


@needs_llama_cpp
def test_sampling_settings_go_to_llama_cpp_and_come_back(tmp_path):
    (model := build()).generation_config.update(do_sample=True, **SAMPLING)
    path = written(model, tmp_path)
    found = defaults_of_llama_server(path)
    keys = "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n"
    assert [found[key] for key in keys] == pytest.approx([*SAMPLING.values(), 2048])
    assert found["samplers"] == ["penalties", "temperature", "top_k", "top_p", "min_p"]
    assert reading.read([path])[1].sampling == SAMPLING | {"do_sample": True}
    model.generation_config = hf.GenerationConfig(do_sample=False)
    assert reading.read([written(model, tmp_path)])[1].sampling == {"do_sample": False}


def test_sampling_settings_that_the_other_side_lacks_are_named(llama, tmp_path):
    (model := build()).generation_config.update(suppress_tokens=[5], num_beams=1, max_length=9)
    with pytest.warns(UserWarning, match="will generate without 'suppress_tokens'") as caught:
        written(model, tmp_path)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match=r"will generate without \['general.sampling.mirostat'\]"):
        load(edited(llama, {"general.sampling.mirostat": 2}))


def test_the_command_line_carries_the_sampling_and_the_tokenizer_both_ways(tmp_path):
    (model := build()).generation_config.update(do_sample=True, **SAMPLING)
    tokenizer = byte_tokenizer(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT_2]))
    for part in (model, tokenizer):
        part.save_pretrained(source := tmp_path / "float")
    command = ["quantize", str(source), "--format", "gguf", "--recipe", "int8", "--out"]
    main([*command, str(path := tmp_path / "a.gguf"), "--test-windows", "0"])
    main(["convert", str(path), "--out", str(back := tmp_path / "back")])
    assert load(back).generation_config.to_dict().items() >= SAMPLING.items()
    assert hf.AutoTokenizer.from_pretrained(back).encode("or  12345") == tokenizer.encode(
        "or  12345"
    )
    model.generation_config.eos_token_id = list(range(40, 50))
    model.generation_config.save_pretrained(source)
    (source / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match="would not stop"):
        main([*command, str(tmp_path / "b.gguf")])


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", {".use_parallel_residual": True}),
        ("llama", {".tensor_data_layout": "Meta AI original pth"}),
        ("gemma3", {".mm.tokens_per_image": 256, ".vision.block_count": 27}),
    ],
)
@torch.no_grad()
def test_published_keys_that_change_nothing_are_accepted(family, keys, tmp_path):
    path, x = written(build(family), tmp_path), text(1, 9)
    assert torch.equal(load(edited(path, keys))(x).logits, load(path)(x).logits)
