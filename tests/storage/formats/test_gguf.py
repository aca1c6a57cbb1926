"""GGUF files, out and in, against the gguf package and llama.cpp itself."""

import json
import struct
from dataclasses import replace

import gguf
import pytest
import torch
from other_tools import (
    GPT_2,
    VOCABULARY,
    assert_is_ordinary,
    byte_tokenizer,
    llama_cpp,
    logits_in_llama_cpp,
    needs_llama_cpp,
    piece_tokenizer,
    splitting_by,
    weights_of,
)
from tiny_decoders import FAMILIES, error, floating, hf, text
from tokenizers import pre_tokenizers
from torch.testing import assert_close

import torchq
from torchq import Recipe, Weights
from torchq._cli.main import main
from torchq._storage.formats.codes import Codes
from torchq._storage.formats.gguf import blocks
from torchq.transformers import export, load

pytestmark = pytest.mark.filterwarnings("error:torchq")

PROMPT = (
    "Objects are Python's abstraction for data. All data in a program is represented by objects"
)
SIZES = {"intermediate_size": 64, "vocab_size": VOCABULARY}
# These take away what llama.cpp has no setting for.
CHANGES = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "qwen2": {"layer_types": None, "use_sliding_window": False},
    "qwen3": {"num_attention_heads": 4},
    "gemma3": {"head_dim": 32, "final_logit_softcapping": 3.0},
    "qwen3_moe": {"moe_intermediate_size": 32, "mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": {"swiglu_limit": 7.0},
}
CHANGES["mistral"] |= {"head_dim": 64}
CHANGES["gpt_oss"] |= {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}}
OLD = {"original_max_position_embeddings": 256, "rope_theta": 500.0}
FACTORS = {"short_factor": [1 + n / 4 for n in range(16)], "long_factor": [9.0] * 16}
ROTARY = {
    "linear": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    "yarn": {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.5, **OLD},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        **OLD,
    },
    "longrope": {"rope_type": "longrope", "factor": 8.0, **FACTORS, **OLD},
}
MODELS = {family: (family, {}) for family in FAMILIES}
MODELS |= {name: ("llama", {"rope_parameters": own}) for name, own in ROTARY.items()}
MODELS["phi3-long"] = (
    "phi3",
    {
        "rope_parameters": ROTARY["longrope"] | {"partial_rotary_factor": 1.0},
        "partial_rotary_factor": 1.0,
        "original_max_position_embeddings": 256,
    },
)
MODELS["gemma3-linear"] = (
    "gemma3",
    {
        "rope_parameters": {
            "full_attention": ROTARY["linear"],
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        }
    },
)


def build(name="llama", **changes):
    family, own = MODELS[name]
    return floating(family, **SIZES | CHANGES.get(family, {}) | own | changes)


def written(model, folder, name="model"):
    export(model, path := folder / f"{name}.gguf", "gguf", tokenizer=byte_tokenizer())
    return path


def kinds_in(path):
    return {t.tensor_type.name for t in gguf.GGUFReader(path).tensors}


def by_gguf(kind, data):
    return torch.tensor(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("kind", blocks.READERS)
def test_each_type_decodes_as_gguf_does_and_has_a_kernel(kind):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    data = torch.randint(256, (3000, size), dtype=torch.uint8)
    factors = {"Q2_K": -4, "Q3_K": -2, "Q6_K": -2}.get(kind, 0)
    count = 2 if kind in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
    values = torch.randn(3000, count) * (torch.rand(3000, count) > 0.1)
    # No writer gives a negative scale beside an offset.
    values = values.abs() if count == 2 else values
    data[:, factors:][:, : 2 * count] = values.half().view(torch.uint8)
    if kind == "MXFP4":
        data[:, 0] = torch.randint(110, 130, (3000,))
    weight = blocks.decode(kind, data, 750).as_qtensor(torch.float32)
    assert torch.equal(weight.dequantize(), by_gguf(kind, data.view(750, -1)))
    matrix = torchq.nn.Matrix(weight)
    parts = matrix._parts(), matrix.qtype, matrix.axis, matrix.block_size, matrix.columns
    assert torchq._library.native.Weights(*parts).takes_blocks(0 if kind == "MXFP4" else 32)


HALF = {"scale_dtype": torch.float16}


@pytest.mark.parametrize(
    ("weights", "kind"),
    [
        (Weights("uint4", 32, offsets=True, **HALF), "Q4_1"),
        (Weights("uint5", 64, offsets=True, **HALF), "Q5_1"),
        (Weights("uint2", 32, offsets=True, **HALF), "Q4_1"),
        (Weights("int4", 128, **HALF), "Q4_0"),
        (Weights("int3", 32, **HALF), "Q4_0"),
        (Weights("uint5", 32, **HALF), "Q5_0"),
        (Weights("int6", 32, **HALF), "Q8_0"),
        (Weights("int8", **HALF), "Q8_0"),
        (Weights("mxfp4"), "MXFP4"),
    ],
)
def test_gguf_decodes_our_blocks_to_our_values(weights, kind):
    matrix = torchq.nn.Linear.from_float(torch.nn.Linear(192, 7), Recipe(weights)).matrix
    found, data = blocks.encode(Codes.of(matrix))
    assert found == kind and torch.equal(by_gguf(kind, data), matrix.values())


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q4_1", "Q5_1", "Q8_0"])
def test_blocks_that_came_in_go_out_as_they_were(kind):
    data = torch.tensor(gguf.quantize(torch.randn(9, 64).numpy(), gguf.GGMLQuantizationType[kind]))
    weight = blocks.decode(kind, data.view(18, -1), 9).as_qtensor(torch.float32)
    found, again = blocks.encode(Codes.of(torchq.nn.Matrix(weight)))
    assert found == kind and torch.equal(again, data)


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_llama_cpp_computes_what_the_model_does(name, tmp_path):
    model = build(name)
    tokens, logits = logits_in_llama_cpp(written(model, tmp_path, "float"), PROMPT, context=256)
    assert tokens[0].tolist() == byte_tokenizer().encode(PROMPT) and tokens.numel() > 20
    assert error(logits, model(tokens).logits[0, -1]) < 2e-3
    path = written(torchq.quantize_model(model, "int4"), tmp_path)
    assert kinds_in(path) == {"F32", "Q4_1", "Q8_0"}
    # Both round each input to 8 bits, though not to the very same codes.
    assert error(logits_in_llama_cpp(path, PROMPT, 256)[1], model(tokens).logits[0, -1]) < 0.08


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("recipe", [None, "int4"])
@torch.no_grad()
def test_a_file_loads_as_the_model_that_it_came_from(name, recipe, tmp_path):
    model, x = build(name), text(2, 30)
    if recipe:
        torchq.quantize_model(model, recipe)
    loaded = load(written(model, tmp_path))
    ours, theirs = weights_of(loaded), weights_of(model)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], x) for key, x in theirs.items() if x.ndim > 1)
    assert error(loaded(x).logits, model(x).logits) < (0.03 if recipe else 1e-4)
    assert loaded.generation_config.eos_token_id == [2]


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "preset", "kinds"),
    [
        ("llama", "Q4_K_M", {"Q4_K", "Q6_K", "Q5_0"}),
        ("mixtral", "Q5_K_M", {"Q5_K", "Q6_K", "Q5_1"}),
        ("qwen3", "Q2_K", {"Q2_K", "Q3_K"}),
        ("gpt_oss", "MXFP4_MOE", {"MXFP4", "Q8_0"}),
        ("gemma3", "IQ4_NL", {"IQ4_NL"}),
    ],
)
@torch.no_grad()
def test_what_llama_cpp_quantized_loads_fuses_and_saves(family, preset, kinds, tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "initializer_range": 0.04}
    source = written(build(family, **sizes), tmp_path, "float")
    llama_cpp("quantize", source, path := tmp_path / "quantized.gguf", preset, 1)
    assert kinds <= kinds_in(path)
    model = load(path)
    file = {t.name: t for t in gguf.GGUFReader(path).tensors}["blk.1.attn_v.weight"]
    expected = torch.tensor(gguf.dequantize(file.data, file.tensor_type))
    assert torch.equal(model.model.layers[1].self_attn.v_proj.weight.dequantize(), expected)
    tokens, logits = logits_in_llama_cpp(path, PROMPT)
    assert error(model(tokens).logits[0, -1], logits) < 0.04
    model = load(path, cpu_activations=replace(torchq.Activations(), min_rows=10**6))
    assert_is_ordinary(model, tmp_path / "saved")


WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
WORDS += r"|\s*[\r\n]+|\s+(?!\S)|\s+"
TOKENIZERS = {
    "gpt-2": byte_tokenizer,
    "smollm": lambda: byte_tokenizer(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT_2])),
    "qwen2": lambda: byte_tokenizer(splitting_by(WORDS % "")),
    "dbrx": lambda: byte_tokenizer(splitting_by(WORDS % "{1,3}")),
    "llama-bpe": lambda: byte_tokenizer(splitting_by(WORDS % "{1,3}"), ignore_merges=True),
    "llama 2": lambda: piece_tokenizer(True),
    "gemma": lambda: piece_tokenizer(False),
}


@needs_llama_cpp
@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_tokenizes_as_transformers_does(name, tmp_path):
    tokenizer, path = TOKENIZERS[name](), tmp_path / "model.gguf"
    export(build(num_hidden_layers=1), path, "gguf", tokenizer=tokenizer)
    sample = f"{PROMPT}.\n\nIt'S  12345 or  7,\n/ camelCase café 日本語 🙂</s> next\t "
    sample += "<think>so" * (name != "llama 2")
    (tmp_path / "text").write_text(sample, "utf-8")
    printed = llama_cpp("tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape")
    assert json.loads(printed) == tokenizer.encode(sample)
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.ggml.pre"].contents() in (name, "default")
    assert fields["tokenizer.chat_template"].contents() == tokenizer.chat_template


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torchq.quantize_model(build()), "float16 would round.*'int4', 'int5'"),
        (lambda: torchq.quantize_model(build(), "nf4"), "it is nf4"),
        (lambda: torchq.prepare_qat(build()), "call convert first"),
        (lambda: build(hidden_act="gelu"), "always has hidden_act='silu'"),
        (lambda: build("qwen3_moe", norm_topk_prob=False), "norm_topk_prob=True"),
        (lambda: build("qwen2", rope_parameters=ROTARY["llama3"]), "no rotary scaling like"),
        (lambda: build(vocab_size=99), "tokenizer has 601 tokens"),
        (lambda: build().model, "with its head"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        written(make(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_tokenizer_is_needed_and_must_split_in_a_known_way(tmp_path):
    with pytest.raises(ValueError, match="pass it as `tokenizer`"):
        export(build(), tmp_path / "a.gguf", "gguf")
    with pytest.raises(ValueError, match="splits a text"):
        export(build(), tmp_path / "a.gguf", "gguf", tokenizer=byte_tokenizer(splitting_by("e")))


def test_it_says_what_changes(tmp_path):
    model = torchq.quantize_model(build("mistral", sliding_window=20, intermediate_size=40), "int2")
    with pytest.warns(UserWarning) as caught:
        loaded = load(written(model, tmp_path))
    told = " ".join(str(each.message) for each in caught)
    assert "beyond 20 tokens" in told and "went as Q4_1" in told and "went as floats" in told
    assert_close(weights_of(loaded), weights_of(model), rtol=0, atol=0)


def test_a_file_keeps_its_tokenizer_and_can_get_another_head(tmp_path):
    (folder := tmp_path / "one").mkdir()
    model, path = torchq.quantize_model(build("granite"), "int4"), folder / "model.gguf"
    export(model, path, "gguf", tokenizer=TOKENIZERS["llama-bpe"]())
    main(["convert", str(folder), "--format", "gguf", "--out", str(tmp_path / "again")])
    before, after = (gguf.GGUFReader(p).fields for p in (path, tmp_path / "again/model.gguf"))
    assert before.keys() == after.keys()
    assert all(before[key].contents() == after[key].contents() for key in before)
    base = load(folder, gguf_file=path.name, architectures=["GraniteModel"])
    assert torch.equal(base(x := text(1, 5))[0], model.model(x)[0])


def patched(data, key, skip, letter, value):
    place = data.index(key.encode()) + len(key) + skip
    return data[:place] + struct.pack(f"<{letter}", value) + data[place + struct.calcsize(letter) :]


DAMAGE = {
    "is not a GGUF file": lambda data: b"version https://git-lfs.github.com/spec/v1",
    "runs past its end": lambda data: data[:3000],
    "ends 100 bytes before": lambda data: data[:-100],
    "header runs": lambda data: patched(data, "ggml.token_type", 8, "Q", 1 << 60),
    "for 4000000000 blocks": lambda data: patched(data, "block_count", 4, "I", 4_000_000_000),
    r"is \[64, 96\] in the file.*\[128, 96\]": lambda data: patched(
        data, "forward_length", 4, "I", 128
    ),
    "does not start where": lambda data: patched(data, "token_embd.weight", 12, "Q", 60),
    "its architecture is 'mamba'": lambda data: data.replace(b"llama", b"mamba"),
    "has no 'context_length'": lambda data: data.replace(b"context_length", b"kontext_length"),
    "which a LlamaModel lacks": lambda data: data.replace(b"1.ffn_norm", b"7.ffn_norm"),
    "lacks 3 of its weights|lacks 9 of": lambda data: patched(data, "block_count", 4, "I", 3),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_gets_an_error_that_names_the_cause(message, tmp_path):
    path = written(torchq.quantize_model(build("mistral"), "int4"), tmp_path)
    path.write_bytes(DAMAGE[message](path.read_bytes()))
    with pytest.raises(ValueError, match=f"^torchq: .*({message})"):
        load(path)


@needs_llama_cpp
def test_a_split_file_loads_and_a_type_that_we_lack_is_named(tmp_path, capsys):
    model = torchq.quantize_model(build(), "int5")
    (folder := tmp_path / "parts").mkdir()
    llama_cpp("gguf-split", "--split-max-tensors", 20, written(model, tmp_path), folder / "model")
    assert len(list(folder.iterdir())) == 2
    assert_close(weights_of(load(folder)), weights_of(model), rtol=0, atol=0)
    source = written(build(hidden_size=256, num_attention_heads=4), tmp_path)
    llama_cpp("quantize", source, path := tmp_path / "ternary.gguf", "TQ1_0", 1)
    with pytest.raises(ValueError, match="can't hold its type TQ1_0"):
        load(path)
    main(["inspect", str(path)])
    assert "TQ1_0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ([], {"Q4_1", "Q8_0"}),
        (["--recipe", "int5"], {"Q5_1", "Q8_0"}),
        (["--recipe", "int8"], {"Q8_0"}),
        (["--max-size", "170kB", "--dtype", "bfloat16"], {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"}),
    ],
)
def test_the_command_line_picks_types_that_gguf_holds(options, kinds, tmp_path, capsys):
    for part in (build(max_position_embeddings=18), byte_tokenizer()):
        part.save_pretrained(source := tmp_path / "float")
    path, quick = tmp_path / "new" / "model.gguf", ["--test-windows", "0"]
    main(["quantize", str(source), "--format", "gguf", "--out", str(path), *quick, *options])
    found = kinds_in(path) - {"F32"}
    if "--max-size" in options:
        assert len(found) > 1 and found <= kinds and 140_000 < path.stat().st_size <= 170_000
    else:
        assert found == kinds
    main(["convert", str(path), "--out", str(tmp_path / "ours")])
    assert_close(weights_of(load(tmp_path / "ours")), weights_of(load(path)), rtol=0, atol=0)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert tokenizer.encode(PROMPT) == byte_tokenizer().encode(PROMPT)
    with pytest.raises(SystemExit, match="already exists"):
        main(["convert", str(tmp_path / "ours"), "--format", "gguf", "--out", str(path)])
