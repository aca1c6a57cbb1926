"""GGUF files, out and in, against the gguf package and llama.cpp itself."""

from dataclasses import replace
from fnmatch import filter as filter_names

import gguf
import pytest
import torch
from other_tools import (
    assert_is_ordinary,
    byte_tokenizer,
    llama_cpp,
    logits_in_llama_cpp,
    needs_llama_cpp,
    piece_tokenizer,
    weights_of,
)
from tiny_decoders import FAMILIES, error, hf, text
from tiny_gguf import MODELS, PROMPT, build, written
from torch.nn import Identity, Linear
from torch.testing import assert_close

import torchq
from torchq import Recipe, Weights
from torchq._cli.main import main
from torchq._storage.formats.codes import Codes
from torchq._storage.formats.gguf import blocks
from torchq.transformers import export, load

pytestmark = pytest.mark.filterwarnings("error:torchq", "ignore:torchq.*LongRoPE")


def kinds_in(path):
    return {t.tensor_type.name for t in gguf.GGUFReader(path).tensors}


def by_gguf(kind, data):
    return torch.tensor(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("kind", blocks.READ)
def test_each_type_decodes_as_gguf_does_and_has_a_kernel(kind):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    data = torch.randint(256, (3000, size), dtype=torch.uint8)
    factors = {"Q2_K": -4, "Q3_K": -2, "Q6_K": -2, "TQ1_0": -2, "TQ2_0": -2}.get(kind, 0)
    count = 2 if kind in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
    values = torch.randn(3000, count) * (torch.rand(3000, count) > 0.1)
    # No writer gives a negative scale beside an offset.
    values = values.abs() if kind in ("Q4_1", "Q5_1") else values
    data[:, factors:][:, : 2 * count] = values.half().view(torch.uint8)
    if kind == "MXFP4":
        data[:, 0] = torch.randint(110, 130, (3000,))
    if kind == "NVFP4":
        data[:, :4] = torch.randint(128, (3000, 4))
    if kind == "IQ1_M":
        # This is the top of its scale's exponent.
        data[:, -1] &= 0xBF
    weight = blocks.decode(kind, data, 750).as_qtensor(torch.float32)
    assert torch.equal(weight.dequantize(), by_gguf(kind, data.view(750, -1)))
    matrix = torchq.nn.Matrix(weight)
    parts = matrix._parts(), matrix.qtype, matrix.axis, matrix.block_size, matrix.columns
    assert torchq._library.native.Weights(*parts).takes_blocks(0 if "FP4" in kind else 32, 0)
    if weight._stored.qtype.k_quant:
        found, again = blocks.encode(Codes.of(matrix))
        assert found == kind and torch.equal(again, data.view(750, -1))
        assert weight.nbytes < 1.04 * data.nbytes
        plain = Codes.of(matrix).plain().as_qtensor(torch.float32).dequantize()
        assert_close(plain, weight.dequantize(), rtol=0, atol=1e-6 * plain.abs().max())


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
        *(
            (Weights(kind.lower(), search=True), kind)
            for kind in blocks.WRITTEN
            if "K" in kind or "IQ" in kind
        ),
    ],
)
def test_gguf_decodes_our_blocks_to_our_values(weights, kind):
    matrix = torchq.nn.Linear.from_float(torch.nn.Linear(512, 7), Recipe(weights)).matrix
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
    tokens, logits = logits_in_llama_cpp(written(model, tmp_path, "float"), PROMPT)
    assert tokens[0].tolist() == byte_tokenizer().encode(PROMPT) and tokens.numel() > 20
    assert error(logits, model(tokens).logits[0, -1]) < 2e-3


def blocks_of_32(qtype, **options):
    return replace(Recipe.of("int4"), weights=Weights(qtype, 32, **HALF, **options))


# The first block has the preset. The second has a type for each layer, and one that is floating.
MIXED = {
    "*.1.self_attn.q*_proj": blocks_of_32("int4"),
    "*.1.self_attn.k_proj": blocks_of_32("int8"),
    "*.1.self_attn.v_proj": Recipe.of("mxfp4"),
    "*.1.*.down_proj": blocks_of_32("int5"),
    "*.1.*.experts": blocks_of_32("int5"),
}


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_llama_cpp_computes_a_model_of_mixed_schemes(family, tmp_path):
    model = build(family).bfloat16()
    rules = {k: v for k, v in MIXED.items() if filter_names(dict(model.named_modules()), k)}
    torchq.quantize_model(model, "int4", overrides=rules, skip=["*.1.self_attn.o_proj"])
    path = written(model, tmp_path)
    assert kinds_in(path) >= {"F32", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q8_0"}
    tokens, logits = logits_in_llama_cpp(path, PROMPT)
    # Read back, it has the same weights, and computes in float32 as llama.cpp does.
    loaded = load(path)
    assert error(logits, loaded(tokens).logits[0, -1]) < 0.08
    assert error(logits, model(tokens).logits[0, -1].float()) < 0.1


@pytest.mark.parametrize(
    ("name", "recipe"), [*((n, None) for n in MODELS), *((n, "int4") for n in FAMILIES)]
)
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
        ("mistral", "IQ3_M", {"IQ3_S", "Q4_K"}),
        ("qwen2", "TQ1_0", {"TQ1_0"}),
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


def with_layer(name, layer):
    (model := build()).set_submodule(name, layer)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torchq.quantize_model(build()), "float16 would round.*'int4', 'int5'"),
        (lambda: torchq.quantize_model(build(), "nf4"), "it is nf4"),
        (lambda: torchq.prepare_qat(build()), "call convert first"),
        (lambda: build(vocab_size=99), "tokenizer has 601 tokens"),
        (
            lambda: with_layer("model.layers.1", Identity()),
            "lacks 'model.layers.1.self_attn.q_proj",
        ),
        (lambda: with_layer("lm_head", Linear(96, 608)), "no place for 'lm_head.bias'"),
        (lambda: with_layer("model.layers.1.mlp.up_proj", Linear(96, 32)), r"makes it \[64, 96"),
        (lambda: build().model, "with its head"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        written(make(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_it_says_what_changes(tmp_path):
    model = torchq.quantize_model(build("mistral", intermediate_size=40), "int2")
    with pytest.warns(UserWarning) as caught:
        loaded = load(written(model, tmp_path))
    told = " ".join(str(each.message) for each in caught)
    assert "went as Q4_1" in told and "went as floats" in told
    assert_close(weights_of(loaded), weights_of(model), rtol=0, atol=0)


def test_a_file_keeps_its_tokenizer_and_can_get_another_head(tmp_path):
    (folder := tmp_path / "one").mkdir()
    model, path = torchq.quantize_model(build("granite"), "int4"), folder / "model.gguf"
    export(model, path, "gguf", tokenizer=piece_tokenizer(False))
    main(["convert", str(folder), "--format", "gguf", "--out", str(tmp_path / "again")])
    before, after = (gguf.GGUFReader(p).fields for p in (path, tmp_path / "again/model.gguf"))
    assert before.keys() == after.keys()
    assert all(before[key].contents() == after[key].contents() for key in before)
    base = load(folder, gguf_file=path.name, architectures=["GraniteModel"])
    assert torch.equal(base(x := text(1, 5))[0], model.model(x)[0])


@needs_llama_cpp
def test_a_split_file_loads_and_a_type_that_we_lack_is_named(tmp_path, capsys):
    model = torchq.quantize_model(build(), "int5")
    (folder := tmp_path / "parts").mkdir()
    llama_cpp("gguf-split", "--split-max-tensors", 20, written(model, tmp_path), folder / "model")
    assert len(list(folder.iterdir())) == 2
    assert_close(weights_of(load(folder)), weights_of(model), rtol=0, atol=0)
    source = written(build(hidden_size=256, num_attention_heads=4, intermediate_size=256), tmp_path)
    llama_cpp("quantize", source, path := tmp_path / "binary.gguf", "Q1_0", 1)
    with pytest.raises(ValueError, match="can't hold its type Q1_0"):
        load(path)
    main(["inspect", str(path)])
    assert "Q1_0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ([], {"Q4_1", "Q8_0"}),
        (["--recipe", "int5"], {"Q5_1", "Q8_0"}),
        (["--recipe", "int8"], {"Q8_0"}),
        (
            ["--max-size", "170kB", "--dtype", "bfloat16"],
            {"Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"},
        ),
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
