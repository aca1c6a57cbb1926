"""Each family goes to llama.cpp and comes back, and is read in the forms that other writers use."""

import gguf
import numpy
import pytest
import torch
import transformers as hf
from gguf_families import FAMILIES, build, with_no_trivial_part
from other_tools import (
    CORPUS,
    byte_tokenizer,
    last_words_of_llama_cpp,
    llama_cpp,
    logits_in_llama_cpp,
    needs_llama_cpp,
    weights_of,
)
from sentence_transformers import SentenceTransformer
from tiny_decoders import error, fused, text
from tiny_gguf import PROMPT, edited, tensors_in, written
from tiny_gguf import build as build_older
from tokenizers import BertWordPieceTokenizer
from torch.testing import assert_close

import torchq
from torchq._cli.main import main
from torchq._integrations.transformers.load import tokenizer_of
from torchq.transformers import load

pytestmark = pytest.mark.filterwarnings("error:torchq")

FLOATING = torchq.Activations(min_rows=10**6)


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_llama_cpp_and_the_loaded_file_compute_what_the_model_does(family, tmp_path):
    path = written(model := build(family), tmp_path)
    tokens, logits = logits_in_llama_cpp(path, PROMPT)
    assert (
        tokens[0].tolist() == byte_tokenizer().encode(PROMPT) == tokenizer_of(path).encode(PROMPT)
    )
    expected = model(tokens).logits
    assert error(logits, expected[0, -1]) < 3e-3
    assert error(load(path)(tokens).logits, expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"full_attn_idxs": [0, 1, 2, 3]}),
        ("granite4", {"layer_types": ["linear_attention"] * 4}),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}),
        ("qwen3_5_moe", {"layer_types": ["full_attention"] * 4}),
    ],
)
def test_a_hybrid_that_would_stop_llama_cpp_is_refused(family, changes, tmp_path):
    with pytest.raises(ValueError, match="blocks are all of one kind"):
        written(build(family, **changes), tmp_path)


class RouterTies(torch.overrides.TorchFunctionMode):
    """Finds the tokens whose experts depend on the last bits of a sum, so have no one answer."""

    def __init__(self, tokens):
        super().__init__()
        self.found = torch.zeros_like(tokens, dtype=torch.bool)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and args[0].dim() == 2:
            scores, last = args[0], result[0].amin(-1, keepdim=True)
            near = (scores < last) & (last - scores < 1e-4 * scores.std())
            self.found |= near.any(-1).view_as(self.found)
        return result


def saved(model, folder, tokenizer=None):
    for part in (model, tokenizer or byte_tokenizer()):
        part.save_pretrained(folder / "float")
    return str(folder / "float")


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_command_line_quantizes_it_and_the_file_goes_back_unchanged(family, tmp_path, capsys):
    sizes = {"hidden_size": 256, "initializer_range": 0.03, "mamba_d_head": 64}
    source, path = saved(build(family, **sizes), tmp_path), tmp_path / "a.gguf"
    quick = "--calibration", "none", "--test-windows", "0"
    main(["quantize", source, "--recipe", "Q5_K_M", "--out", str(path), *quick])
    assert "In this format" not in capsys.readouterr().err
    assert "Q5_K" in {each.tensor_type.name for each in gguf.GGUFReader(path).tensors}
    tokens, logits = logits_in_llama_cpp(path, PROMPT)
    model = load(path, cpu_activations=FLOATING)
    with RouterTies(tokens) as ties:
        expected = model(tokens).logits
    assert error(logits, expected[0, -1]) < 0.08
    before, after = tensors_in(path), tensors_in(written(model, tmp_path, "again"))
    assert before.keys() == after.keys()
    assert all(
        numpy.array_equal(x, after[name]) for name, x in before.items() if x.dtype == "uint8"
    )
    assert ties.found.sum() <= 2
    assert error(fused(model)(tokens).logits[~ties.found], expected[~ties.found]) < 0.01


@needs_llama_cpp
@torch.no_grad()
def test_a_k_quant_whose_heads_llama_cpp_has_in_turn_keeps_its_super_blocks(tmp_path):
    sizes = {"hidden_size": 256, "linear_num_value_heads": 8, "initializer_range": 0.03}
    source = written(build("qwen3_5", **sizes), tmp_path)
    llama_cpp("quantize", source, path := tmp_path / "quantized.gguf", "Q6_K", 1)
    model, (tokens, logits) = load(path), logits_in_llama_cpp(path, PROMPT)
    assert model.model.layers[0].linear_attn.out_proj.matrix.qtype == "q6_k"
    assert error(logits, model(tokens).logits[0, -1]) < 0.1
    assert error(logits, fused(load(path))(tokens).logits[0, -1]) < 0.1
    name = "blk.0.ssm_out.weight"
    assert numpy.array_equal(
        tensors_in(path)[name], tensors_in(written(model, tmp_path, "again"))[name]
    )
    wanted = torchq.Recipe(torchq.Weights("q4_k"))
    with pytest.raises(ValueError, match="an order that would split its blocks"):
        written(torchq.quantize_model(load(source), wanted, skip="*.conv1d"), tmp_path)


SCALED = [lambda f=f: build_older(f) for f in ("mistral", "mixtral", "qwen3", "qwen3_moe")]


@needs_llama_cpp
@pytest.mark.parametrize(
    "make",
    [
        *SCALED,
        lambda: build("qwen3_5", linear_num_value_heads=2),
        lambda: build("qwen3_5_moe", linear_num_value_heads=2),
    ],
)
@torch.no_grad()
def test_nvfp4_goes_with_its_tensor_scales(make, tmp_path):
    config = make().config
    config.update(
        {"hidden_size": 192, "moe_intermediate_size": 64}
        | ({"head_dim": 64} if "3_5" not in config.model_type else {})
    )
    model = with_no_trivial_part(hf.AutoModelForCausalLM.from_config(config))
    path, quick = tmp_path / "a.gguf", ("--calibration", "none", "--test-windows", "0")
    main(["quantize", saved(model, tmp_path), "--recipe", "NVFP4", "--out", str(path), *quick])
    loaded, (tokens, logits) = load(path), logits_in_llama_cpp(path, PROMPT)
    assert any(name.endswith(".scale") for name in tensors_in(path))
    assert error(logits, loaded(tokens).logits[0, -1]) < 0.1
    for name, values in weights_of(model).items():
        assert (weights_of(loaded)[name] - values).norm() <= 0.12 * values.norm()


@torch.no_grad()
def test_experts_whose_tensor_scales_differ_are_read(tmp_path):
    model = torchq.quantize_model(build_older("mixtral", hidden_size=192), "nvfp4")
    path, name = written(model, tmp_path), "blk.0.ffn_up_exps.scale"
    gains = torch.arange(1.0, 7)
    loaded = load(edited(path, tensors={name: tensors_in(path)[name] * gains.numpy()}))
    expected = weights_of(model)[key := "model.layers.0.mlp.experts.gate_up_proj"]
    expected[:, 64:] *= gains[:, None, None]
    assert_close(weights_of(loaded)[key], expected)


def joined(path, whole, parts, axis=0):
    known, changes = tensors_in(path), {}
    for name in (name for name in known if f".{parts[0]}." in name):
        names = [name.replace(parts[0], part) for part in parts]
        changes |= dict.fromkeys(names)
        changes[name.replace(parts[0], whole)] = numpy.concatenate([known[n] for n in names], axis)
    assert changes
    return edited(path, tensors=changes)


def as_before_latent_caches(path):
    known, changes = tensors_in(path), {}
    for name in (name for name in known if "attn_k_b" in name):
        values = name.replace("k_b", "v_b")
        whole = numpy.concatenate([known[name].transpose(0, 2, 1), known[values]], 1)
        changes |= {name: None, values: None, name.replace("k_b", "kv_b"): whole.reshape(-1, 32)}
    keys = {"head_count_kv": 4, "key_length": 48, "value_length": 24}
    keys |= {"key_length_mla": None, "value_length_mla": None}
    return edited(path, {f".attention.{key}": x for key, x in keys.items()}, changes)


def with_a_drafting_block(path):
    keys = {".block_count": 5, ".nextn_predict_layers": 1}
    keys[".attention.recurrent_layers"] = [True, True, True, False, False]
    return edited(path, keys, {"blk.4.nextn.enorm.weight": [1.0] * 128})


OTHER_FORMS = {
    "fused q, k and v": (
        build_older,
        lambda p: joined(p, "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
    ),
    "fused experts": (
        lambda: build("qwen3_5_moe"),
        lambda p: joined(p, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1),
    ),
    "a fused gate": (
        lambda: build("qwen3_5"),
        lambda p: joined(p, "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
    ),
    "fused decays": (
        lambda: build("qwen3_5"),
        lambda p: joined(p, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
    ),
    "a drafting block": (lambda: build("qwen3_5"), with_a_drafting_block),
    "no latent cache": (lambda: build("deepseek3"), as_before_latent_caches),
    "unused keys": (
        lambda: build("gemma4"),
        lambda p: edited(p, {}, {"blk.3.attn_k_norm.weight": [1.0] * 64}),
    ),
    "lists of counts": (
        lambda: build_older("granite"),
        lambda p: edited(
            p,
            {
                ".attention.head_count": [3, 3],
                ".attention.head_count_kv": [1, 1],
                ".ssm.state_size": 256,
            },
        ),
    ),
    "a list of windows": (
        lambda: build_older("gemma3"),
        lambda p: edited(p, {".attention.sliding_window_pattern": [True, False]}),
    ),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
@torch.no_grad()
def test_other_writers_forms_load_as_the_same_model(form, tmp_path):
    make, change = OTHER_FORMS[form]
    model, x = make(), text(1, 30)
    assert error(load(change(written(model, tmp_path)))(x).logits, model(x).logits) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma2", {"query_pre_attn_scalar": 20}, "query_pre_attn_scalar=20"),
        ("gemma2", {"tie_word_embeddings": False}, "head is not tied"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping=None"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma4", {"num_kv_shared_layers": 1}, "its shared ones"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers="),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx=True"),
        ("lfm2", {"conv_bias": True}, "conv_bias=True"),
        ("olmoe", {"clip_qkv": 2.0}, "clip_qkv=2.0"),
        ("granite4", {"time_step_limit": (0.0, 1.0)}, "time_step_limit"),
        ("deepseek2", {"topk_method": "group_limited_greedy"}, "topk_method="),
        ("deepseek3", {"rope_interleave": False}, "rope_interleave=False"),
        ("qwen3_5", {"linear_value_head_dim": 64}, "ssm.inner_size"),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention"] * 2}, "fixed period"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(family, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        written(build(family, **changes), tmp_path)


def embedder(folder, pooling, lowercase=True):
    pieces = BertWordPieceTokenizer(lowercase=lowercase)
    pieces.train_from_iterator(CORPUS, 400, show_progress=False)
    tokenizer = hf.BertTokenizer(pieces.get_vocab(), do_lower_case=lowercase)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
    config = hf.BertConfig(vocab_size=400, num_hidden_layers=2, initializer_range=0.1, **sizes)
    whole = SentenceTransformer(
        saved(with_no_trivial_part(hf.BertModel(config)), folder, tokenizer)
    )
    whole[1] = type(whole[1])(64, pooling)
    whole.save(str(folder / "embedder"), create_model_card=False)
    return whole, str(folder / "embedder")


@needs_llama_cpp
@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_an_embedder_gives_its_vectors_in_llama_cpp_and_once_it_is_converted_back(
    pooling, tmp_path
):
    (whole, source), path = embedder(tmp_path, pooling), tmp_path / "a.gguf"
    sample = f"{PROMPT}: It'S 12345 Café 日本語 unknowable?"
    expected = whole.encode(sample, normalize_embeddings=True, convert_to_tensor=True)
    main(["quantize", source, "--recipe", "Q8_0", "--out", str(path)])
    printed = last_words_of_llama_cpp(
        "embedding",
        "-m",
        path,
        "-p",
        sample,
        "--embd-output-format",
        "raw",
        "-t",
        1,
        ending=r"(\S+\s+){64}",
    )
    assert error(torch.tensor(list(map(float, printed.split()))), expected) < 0.03
    assert tokenizer_of(path).encode(sample) == whole.tokenizer.encode(sample)
    main(["convert", str(path), "--out", str(tmp_path / "back")])
    assert load(tmp_path / "back").pooler is None
    found = SentenceTransformer(str(tmp_path / "back")).encode(sample, convert_to_tensor=True)
    assert error(found, expected) < 0.03


@pytest.mark.parametrize(
    ("pooling", "lowercase", "message"),
    [("max", True, "pools by 'max'"), ("mean", False, "not the uncased BERT's")],
)
def test_an_embedder_that_llama_cpp_lacks_is_refused(pooling, lowercase, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(
            [
                "quantize",
                embedder(tmp_path, pooling, lowercase)[1],
                "--out",
                str(tmp_path / "a.gguf"),
            ]
        )
