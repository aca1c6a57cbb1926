"""`torchq quantize` with llama.cpp's names for a file, and what makes that file fit to publish."""

import re
from pathlib import Path

import gguf
import numpy
import pytest
import torch
from huggingface_hub import ModelCard
from other_tools import CORPUS, byte_tokenizer, llama_cpp, logits_in_llama_cpp, needs_llama_cpp
from tiny_decoders import error
from tiny_gguf import PROMPT, build, tensors_in, written

from torchq._cli.main import _MIXES, main
from torchq.transformers import export, load

pytestmark = pytest.mark.filterwarnings("error:torchq")

WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
MODELS = {
    "deep": ("qwen3", WIDE | {"num_hidden_layers": 16, "num_key_value_heads": 4}),
    "shared heads": ("mistral", WIDE | {"num_attention_heads": 4, "intermediate_size": 96}),
    "eight experts": ("mixtral", WIDE | {"num_attention_heads": 4, "num_local_experts": 8}),
    "fused": ("phi3", WIDE | {"num_attention_heads": 4, "num_key_value_heads": 4}),
}
QUICK = "--calibration", "none", "--test-windows", "0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, card=None, has_outliers=False):
    family, changes = MODELS[name]
    model = build(family, **changes)
    # A trained model's channels differ in size. Without that, calibration gains only by chance.
    for key, weight in model.state_dict().items():
        if has_outliers and key.endswith("norm.weight"):
            weight *= torch.tensor([2.5] + [0.5] * 15).repeat(len(weight) // 16)
    for part in (model, byte_tokenizer()):
        part.save_pretrained("tiny-model")
    if card:
        Path("tiny-model/README.md").write_text(card)
    return model


def quantize(out, *options):
    main(["quantize", "tiny-model", "--out", out, *options])
    return Path(out)


def types_in(path):
    """Older releases of llama.cpp fall back on IQ4_NL, and newer ones on Q4_0, of the same size."""
    return {
        t.name: t.tensor_type.name.replace("Q4_0", "IQ4_NL") for t in gguf.GGUFReader(path).tensors
    }


def settings_in(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "mixes"),
    [
        ("deep", ["Q3_K_M", "Q4_K_S", "Q4_K_M"]),
        ("shared heads", _MIXES),
        ("eight experts", ["Q2_K", "Q4_K_M", "IQ4_XS"]),
        ("fused", ["Q3_K_L", "Q5_K_M"]),
    ],
)
def test_without_calibration_each_tensor_has_the_type_that_llama_cpp_gives_it(
    name, mixes, tmp_path
):
    source = written(saved(name), tmp_path, "float")
    for mix in mixes:
        llama_cpp("quantize", source, "theirs.gguf", mix, 1)
        ours = quantize(f"{mix}.gguf", "--recipe", mix.lower(), *QUICK)
        assert types_in(ours) == types_in("theirs.gguf"), mix
        assert (
            settings_in(ours)["general.file_type"]
            == settings_in("theirs.gguf")["general.file_type"]
        )


@needs_llama_cpp
@pytest.mark.parametrize("mix", ["Q2_K", "Q4_K_M"])
@torch.no_grad()
def test_a_calibrated_file_is_no_larger_than_llama_cpps_and_is_closer_to_the_model(mix, tmp_path):
    model = saved("fused", has_outliers=True)
    llama_cpp(
        "quantize", written(model, tmp_path, "float"), theirs := tmp_path / "theirs.gguf", mix, 1
    )
    Path("text").write_text(CORPUS[0])
    ours = quantize("ours.gguf", "--recipe", mix, "--calibration", "text", "--test-windows", "0")
    assert 0.93 < ours.stat().st_size / theirs.stat().st_size <= 1
    tokens, logits = logits_in_llama_cpp(ours.resolve(), PROMPT)
    found, other = (load(path)(tokens).logits for path in (ours, theirs))
    assert error(logits, found[0, -1]) < 0.05
    assert error(found, model(tokens).logits) < 0.85 * error(other, model(tokens).logits)


@torch.no_grad()
def test_a_layer_whose_input_has_an_outlier_gets_a_type_with_short_blocks_of_inputs():
    block = (model := saved("fused")).model.layers[1]
    block.post_attention_layernorm.weight[7], block.mlp.gate_up_proj.weight[:, 7] = 100, 0
    model.save_pretrained("tiny-model")
    Path("text").write_text(CORPUS[0])
    options = "--recipe", "Q4_K_M", "--calibration", "text", "--test-windows", "0"
    kinds = types_in(quantize("a.gguf", *options))
    assert kinds["blk.1.ffn_up.weight"] in ("IQ4_NL", "Q5_0", "Q8_0")
    assert kinds["blk.0.ffn_up.weight"].endswith(("_K", "XS"))


def test_max_size_chooses_among_k_quants_for_the_table_too():
    saved("fused")
    path = quantize("a.gguf", "--max-size", "480kB", "--test-windows", "0")
    kinds = types_in(path)
    assert 440_000 < path.stat().st_size <= 480_000 and kinds["token_embd.weight"] != "Q8_0"
    assert len({kind for kind in kinds.values() if kind.endswith(("_K", "XS"))}) > 1


def test_the_file_and_its_card_say_what_it_is(capsys):
    saved("fused", "---\nlicense: other\nlicense_name: a-licence\n---\n# A model")
    main(
        [
            "quantize",
            str(Path("tiny-model").resolve()),
            "--recipe",
            "Q4_K_M",
            "--out",
            "out",
            "--calibration",
            "none",
        ]
    )
    found, card = settings_in("out/model.gguf"), ModelCard.load("out/model.md")
    assert found["general.name"] == found["general.base_model.0.name"] == "tiny-model"
    assert (found["general.license"], found["general.license.name"]) == ("other", "a-licence")
    assert found["general.size_label"] == "1.2M" and card.data.license_name == "a-licence"
    assert re.search(r"  KL, mean .*", capsys.readouterr().out)[0] in card.text
    assert "as Q4_K_M, without calibration" in card.text
    assert all(str(Path.cwd()).encode() not in each.read_bytes() for each in Path("out").iterdir())
    main(["convert", "out", "--out", "again.gguf"])
    assert settings_in("again.gguf") == found
    before, after = tensors_in("out/model.gguf"), tensors_in("again.gguf")
    assert all(numpy.array_equal(data, after[name]) for name, data in before.items())


def test_a_name_stays_text_and_does_not_change_the_tokenizer():
    saved("fused")
    Path("tiny-model").rename(name := "Phi-3 <b>*x*")
    main(["quantize", name, "--out", "a.gguf", *QUICK])
    assert settings_in("a.gguf")["general.name"] == "Phi 3 <b>*x*"
    assert not re.search(r"<b>|\*x", Path("a.md").read_text())


@needs_llama_cpp
@torch.no_grad()
def test_a_split_file_runs_in_llama_cpp_and_loads(tmp_path):
    saved("fused")
    whole = load(quantize("whole.gguf", *QUICK))
    quantize("parts/a.gguf", "--split-size", "400kB", *QUICK)
    first, *others = sorted((tmp_path / "parts").glob("*.gguf"))
    assert first.name == "a-00001-of-00003.gguf" and all(p.stat().st_size < 402_000 for p in others)
    tokens, logits = logits_in_llama_cpp(first, PROMPT)
    assert torch.equal(load("parts")(tokens).logits, whole(tokens).logits)
    assert error(logits, whole(tokens).logits[0, -1]) < 0.05
    with pytest.raises(SystemExit, match="already exists"):
        quantize("parts/a.gguf", *QUICK)
    with pytest.raises(ValueError, match="a part can't be as small as 1,000 bytes"):
        export(whole, "small.gguf", "gguf", max_shard_size=1000)


@pytest.mark.parametrize("taken", ["a.md", "mmproj-a.gguf"])
def test_a_file_beside_the_output_is_not_overwritten(taken):
    saved("fused")
    Path(taken).write_text("mine")
    with pytest.raises(SystemExit, match=f"{taken} already exists"):
        quantize("a.gguf", *QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "Q4_K_M", "--format", "torchq"], "is for GGUF; use it with --format gguf"),
        (["--split-size", "1GB"], "--split-size is for GGUF"),
        (["--format", "gguf", "--split-size", "0"], "must be positive"),
        (["--format", "gguf", "--recipe", "rot4"], "use a name such as Q4_K_M"),
        (["--format", "gguf", "--recipe", "nvfp4"], "misses NVFP4's tensor scales in this phi3"),
    ],
)
def test_a_refusal_says_what_works(options, message):
    saved("fused")
    with pytest.raises(SystemExit, match=message):
        quantize("out", *options)


def test_quantize_and_convert_each_name_a_command_that_works():
    saved("fused")
    for wrong, out in (["convert", "tiny-model"], "a"), (["quantize", "a"], "b"):
        with pytest.raises(SystemExit) as caught:
            main([*wrong, "--out", out])
        main(re.findall(r"`torchq ([^`]*--out[^`]*)`", str(caught.value))[0].split())
        assert load(out).is_quantized
