"""Where a folder keeps its settings, what it may not hide, and the limits on its counts."""

import json
import shutil
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from other_tools import weights_of
from safetensors.torch import load_file, save_file
from tiny_decoders import floating, hf
from torch.testing import assert_close

import torchq
from torchq._integrations.transformers.foreign_files import is_quantized
from torchq._integrations.transformers.load import class_of
from torchq.transformers import load

pytestmark = pytest.mark.filterwarnings("error:torchq")

UP, ESCAPE = "model.layers.1.mlp.up_proj", "\x1b]0;title\x07\x1b[2J"
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
COMPRESSED = {"format": "float-quantized", "config_groups": {"all": {"weights": FLOAT8}}}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(path := folder / "model.safetensors") | changes
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, path)


def in_float8(folder):
    """Saves codes and scales with no settings, and returns the weights that they stand for."""
    (model := floating()).save_pretrained(folder)
    weights, changes = weights_of(model), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        codes = (weights[name] / scale).to(torch.float8_e4m3fn)
        changes |= {name: codes, f"{name}_scale": scale}
        weights[name] = codes.float() * scale
    edit_tensors(folder, changes)
    return weights


def saved(kind, folder):
    if kind == "fp8":
        in_float8(folder)
        edit(folder / "config.json", quantization_config={"quant_method": "fp8"})
    else:
        model = floating()
        (model if kind == "float" else torchq.quantize_model(model, "int4")).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"compression_config": COMPRESSED}),
        ("config.json", {"compression_config": {"quant_method": "fp8"}}),
        ("hf_quant_config.json", MODELOPT),
        # These are as MiniMax, Xiaomi and auto-round write them.
        ("config.json", {"quantization_config": {"quant_method": "fp8", "fmt": "float8_e4m3fn"}}),
        ("config.json", {"quantization_config": {"quant_method": "fp8", "store_dtype": "fp8"}}),
        ("config.json", {"compression_config": COMPRESSED | {"provider": "auto-round"}}),
    ],
)
def test_settings_are_found_wherever_a_tool_keeps_them(file, settings, tmp_path):
    expected = in_float8(tmp_path / "theirs")
    edit(tmp_path / "theirs" / file, **settings)
    model = load(tmp_path / "theirs")
    assert is_quantized(str(tmp_path / "theirs"))
    assert_close(weights_of(model), expected, rtol=0, atol=0)
    torchq.dequantize_model(model).save_pretrained(tmp_path / "float")
    assert not is_quantized(str(tmp_path / "float"))


def test_a_folder_that_claims_to_be_floating_but_holds_codes_is_refused(tmp_path):
    in_float8(tmp_path)
    assert is_quantized(str(tmp_path))
    with pytest.raises(ValueError, match=r"already quantized, as '.*proj.weight' shows"):
        load(tmp_path)
    edit(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    with pytest.raises(ValueError, match="whose quant_algo is 'W4A8_AWQ'"):
        load(tmp_path)


def test_scales_for_inputs_and_the_cache_are_named_as_unused(tmp_path):
    expected = load(saved("fp8", tmp_path)).get_submodule(UP).weight + 0
    names = f"{UP}.input_scale", "model.layers.0.self_attn.k_scale"
    edit_tensors(tmp_path, dict.fromkeys(names, torch.ones(())))
    with pytest.warns(UserWarning, match="2 static scales, such as '.*k_scale', are not used"):
        model, report = load(tmp_path, output_loading_info=True)
    assert torch.equal(model.get_submodule(UP).weight + 0, expected)
    assert not report["unexpected_keys"]


@pytest.mark.parametrize("kind", ["float", "fp8", "torchq"])
@pytest.mark.parametrize(("layers", "message"), [(1, "layers.1."), (3, "layers.2.")])
def test_a_config_with_a_block_too_few_or_too_many_is_refused(kind, layers, message, tmp_path):
    edit(saved(kind, tmp_path) / "config.json", num_hidden_layers=layers)
    with pytest.raises(ValueError, match=f"^torchq: .*{message}"):
        load(tmp_path)


def test_a_float_model_may_change_its_head_and_have_old_buffers_but_no_strays(tmp_path):
    folder = saved("float", tmp_path)
    edit_tensors(folder, {"model.layers.0.self_attn.masked_bias": torch.ones(())})
    assert load(folder, architectures=["LlamaForSequenceClassification"]).score.out_features == 2
    edit_tensors(folder, {"model.layers.0.mlp.act.scales": torch.ones(104)})
    with pytest.raises(ValueError, match=r"no use for, such as .*act\.scales"):
        load(folder)


@pytest.mark.parametrize("kind", ["float", "fp8"])
def test_a_block_for_drafting_old_tables_and_windows_line_ends_are_harmless(kind, tmp_path):
    expected = weights_of(load(saved(kind, tmp_path)))
    names = "2.enorm.weight", "2.input_layernorm.weight", "0.self_attn.rotary_emb.cos_cached"
    edit_tensors(tmp_path, {f"model.layers.{name}": torch.ones(8) for name in names})
    edit(tmp_path / "generation_config.json", stop_strings=["\r\n"])
    assert_close(weights_of(load(tmp_path)), expected, rtol=0, atol=0)


def test_the_caller_may_ask_for_fewer_blocks(tmp_path):
    assert len(load(saved("float", tmp_path), num_hidden_layers=1).model.layers) == 1


def test_the_caller_may_ask_for_a_part_that_has_its_own_config(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    whole = hf.CLIPModel(hf.CLIPConfig(text_config=sizes, vision_config=sizes))
    whole.save_pretrained(tmp_path)
    part = load(tmp_path, architectures=["CLIPTextModel"])
    assert torch.equal(*(x.get_input_embeddings().weight for x in (part, whole.text_model)))


def test_a_model_may_lack_what_only_pretraining_uses(tmp_path):
    config = hf.Wav2Vec2Config(hidden_size=48, intermediate_size=32, conv_dim=[8] * 7)
    (model := hf.Wav2Vec2ForCTC(config).eval()).save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"wav2vec2.masked_spec_embed": None})
    assert torch.equal(load(tmp_path)(x := torch.randn(1, 800)).logits, model(x).logits)


def test_shards_must_be_in_the_folder_and_hold_each_tensor_once(tmp_path):
    folder = saved("fp8", tmp_path / "model")
    shutil.copy(folder / "model.safetensors", folder / "again.safetensors")
    for other, message in {"again": "in another shard too", "../model/again": "own folder"}.items():
        places = {"a": "model.safetensors", "b": f"{other}.safetensors"}
        edit(folder / "model.safetensors.index.json", weight_map=places)
        with pytest.raises(ValueError, match=message):
            load(folder)


def with_a_strange_dtype(folder):
    header = json.dumps({"x": {"dtype": ESCAPE, "shape": [], "data_offsets": [0, 0]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: edit(folder / "config.json", model_type=ESCAPE),
        lambda folder: edit(folder / "config.json", architectures=[ESCAPE]),
        lambda folder: edit(folder / "config.json", rope_parameters={"rope_type": ESCAPE}),
        lambda folder: edit(folder / "generation_config.json", cache_implementation=ESCAPE),
        lambda folder: edit(folder / "model.safetensors.index.json", weight_map={"a": ESCAPE}),
        lambda folder: edit_tensors(folder, {ESCAPE: torch.ones(1)}),
        with_a_strange_dtype,
    ],
)
def test_terminal_escapes_stay_text(change, tmp_path):
    change(saved("fp8", tmp_path))
    with pytest.raises((ValueError, OSError)) as caught:
        load(tmp_path)
    shown = "".join(traceback.format_exception(caught.value))
    assert "\x1b" not in shown and "\x07" not in shown and r"\x1b]0;title" in shown


UNDER_A_CAP = """
import resource, sys, time
from transformers import LlamaForCausalLM
from torchq._integrations.transformers.load import class_of
from torchq.transformers import load
load(sys.argv[1])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 15,) * 2)
for folder in sys.argv[2:]:
    try:
        load(folder)
    except ValueError as error:
        print(error)
"""
MANY = range(5000)
EXCESSES = [
    *((kind, {"num_hidden_layers": 10_000}, "limit of 1,024") for kind in ("fp8", "torchq")),
    *((kind, {"num_hidden_layers": 1_000}, "far more layers") for kind in ("float", "torchq")),
    *((kind, {"intermediate_size": 10**8}, "far more weights") for kind in ("float", "fp8")),
    ("torchq", {"vocab_size": 10**7}, "far more weights"),
    ("float", {"text_config": {"num_hidden_layers": 10**12}}, "limit of 1,024"),
    ("float", {"vocab_size": 10**9}, "limit of 16,777,216"),
    ("float", {"num_local_experts": 10**6}, "limit of 65,536"),
    ("float", {"num_labels": 10**9}, "limit of 1,048,576"),
    ("float", {"notes": "x" * 16_000_000}, "limit of 16,000,000"),
    ("float", {"weight_map": {str(n): f"{n}.safetensors" for n in MANY}}, "limit of 4,096"),
    (
        "fp8",
        {
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "config_groups": {str(n): {"weights": FLOAT8} for n in MANY},
            }
        },
        "limit of 4,096",
    ),
]


def test_counts_past_the_limits_or_the_files_are_refused_in_little_memory_and_time(tmp_path):
    folders = [saved("fp8", tmp_path / "good")]
    for index, (kind, change, _) in enumerate(EXCESSES):
        folders.append(saved(kind, tmp_path / str(index)))
        file = "model.safetensors.index.json" if "weight_map" in change else "config.json"
        edit(folders[-1] / file, **change)
    command, root = [sys.executable, "-c", UNDER_A_CAP, *folders], Path(torchq.__file__).parents[1]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr[-2000:]
    for line, (*_, message) in zip(done.stdout.splitlines(), EXCESSES, strict=True):
        assert line.startswith("torchq: ") and message in line


@pytest.mark.parametrize(("classes", "head"), [(10, "ForImageClassification"), (0, "")])
def test_a_model_of_timm_keeps_its_classifier(classes, head):
    # Its own config's class would need timm.
    config = SimpleNamespace(model_type="timm_wrapper", architectures=None, num_labels=classes)
    assert class_of(config, "resnet").__name__ == f"AutoModel{head}"
