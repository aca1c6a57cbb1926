"""compressed-tensors exports of recent families: transformers reads them, and vLLM's rules hold."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from tiny_decoders import error, text

import torchq
from torchq import Recipe, Weights
from torchq._integrations.transformers import to_compressed_tensors
from torchq.transformers import export

pytestmark = pytest.mark.filterwarnings("ignore:torchq")

FORMAT = "compressed-tensors"
BINARY = Recipe(Weights("nvfp4", scale_dtype=torch.float8_e8m0fnu))
EIGHT_BITS = Recipe()
SIZES = {
    "vocab_size": 61,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.04,
}
LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 2}
SHARED = {"num_experts": 2, "num_experts_per_tok": 2}
SHARED |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
LINEAR |= {f"linear_num_{role}_heads": 2 for role in ("key", "value")}
LINEAR |= {f"linear_{role}_head_dim": 32 for role in ("key", "value")}
FAMILIES = {
    "mixtral": LOCAL,
    "phimoe": LOCAL,
    "granitemoe": LOCAL,
    "gpt_oss": LOCAL,
    "llama4_text": LOCAL | {"intermediate_size_mlp": 128},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | SHARED,
    "qwen3_next": LINEAR | SHARED,
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 2,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "head_dim": 32,
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "vocab_size_per_layer_input": 61,
        "hidden_size_per_layer_input": 32,
    },
    "deepseek_v3": {
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 64,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
    },
}


def recent(family, dtype=torch.float32):
    config = hf.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def exported(model, folder, limit=1e-4):
    """Returns the settings and the tensors, once transformers has given the model's logits."""
    export(model, folder, FORMAT)
    theirs, report = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert error(theirs(x := text(1, 8)).logits, model(x).logits) < limit
    config = json.loads((folder / "config.json").read_text())
    return config["quantization_config"], load_file(folder / "model.safetensors")


def bits_of(name, settings):
    """A server leaves an ignored layer floating, and gives any other its first group's scheme."""

    def is_in(targets):
        return any(re.match(t[3:], name) if t[:3] == "re:" else t == name for t in targets)

    groups = settings["config_groups"].values()
    found = [g for g in groups if is_in(g["targets"]) or g["targets"] == ["Linear"]]
    return None if is_in(settings["ignore"]) or not found else found[0]["weights"]["num_bits"]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_next", "qwen3_5_moe_text", "deepseek_v3"])
def test_experts_may_have_another_scheme_than_the_rest(family, tmp_path):
    model = torchq.quantize_model(recent(family), "w4a16", overrides={"*.experts": EIGHT_BITS})
    settings, tensors = exported(model, tmp_path)
    layers = [name.removesuffix(".weight_packed") for name in tensors if "weight_packed" in name]
    found = {(".experts." in name, bits_of(name, settings)) for name in layers}
    assert found == {(True, 8), (False, 4)}


@pytest.mark.parametrize(
    ("family", "skip", "experts"),
    [
        ("gpt_oss", (), "mlp.experts.0.gate_proj"),
        ("granitemoe", (), "block_sparse_moe.experts.0.gate_proj"),
        ("gemma4_text", (), "experts.0.down_proj"),
        ("mixtral", "*.experts", "block_sparse_moe.experts.0.w1"),
    ],
)
def test_floating_experts_are_ignored_by_the_names_that_a_server_asks_for(
    family, skip, experts, tmp_path
):
    settings, _ = exported(torchq.quantize_model(recent(family), "w4a16", skip=skip), tmp_path)
    assert bits_of(f"model.layers.1.{experts}", settings) is None
    assert bits_of("model.layers.1.self_attn.q_proj", settings) == 4


@pytest.mark.parametrize(
    ("family", "router"),
    [
        ("qwen3_next", "mlp.shared_expert_gate"),
        ("gemma4_text", "router.proj"),
        ("phimoe", "block_sparse_moe.gate"),
    ],
)
def test_routers_and_gates_go_as_floats(family, router, tmp_path):
    settings, tensors = exported(torchq.quantize_model(recent(family), "w4a16"), tmp_path)
    assert tensors[f"model.layers.1.{router}.weight"].dtype == torch.float32
    assert bits_of(f"model.layers.1.{router}", settings) is None


def test_a_joined_layer_that_the_model_lacks_is_named_with_the_others(tmp_path):
    model = torchq.quantize_model(recent("gemma4_text"), "w4a16", overrides={"*.mlp": EIGHT_BITS})
    settings, tensors = exported(model, tmp_path)
    assert not any("layers.1.self_attn.v_proj" in name for name in tensors)
    assert bits_of("model.layers.1.self_attn.v_proj", settings) == 4


@pytest.mark.parametrize(
    ("family", "pairs"),
    [
        ("qwen3_5_text", ["linear_attn.in_proj_qkv in_proj_z", "linear_attn.in_proj_b in_proj_a"]),
        ("deepseek_v3", ["self_attn.q_a_proj kv_a_proj_with_mqa", "mlp.gate_proj up_proj"]),
    ],
)
def test_layers_that_share_an_input_share_their_tensor_scale(family, pairs, tmp_path):
    model, names = recent(family, torch.bfloat16), []
    for first, second in map(str.split, pairs):
        names.append([f"model.layers.0.{n}" for n in (first, f"{first.split('.')[0]}.{second}")])
        model.get_submodule(names[-1][0]).weight.data /= 4
    skip = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    _, tensors = exported(torchq.quantize_model(model, BINARY, skip=skip), tmp_path, 0.03)
    for pair in names:
        assert len({float(model.get_submodule(name).matrix.tensor_scale) for name in pair}) == 2
        assert len({float(tensors[f"{name}.weight_global_scale"]) for name in pair}) == 1


def test_tensor_scales_are_shared_if_only_negligible_scales_move_and_else_refused(tmp_path):
    model = recent("qwen3_5_text", torch.bfloat16)
    model.model.layers[0].mlp.up_proj.weight.data[:64] /= 2**14
    model.model.layers[0].mlp.gate_proj.weight.data *= 4
    with pytest.warns(UserWarning, match="nearly zero were rounded"):
        exported(torchq.quantize_model(model, BINARY), tmp_path, 0.03)
    with pytest.raises(ValueError, match=r"only one of their tensor scales; .*float8_e8m0fnu"):
        export(torchq.quantize_model(recent("qwen3_5_text"), "nvfp4"), tmp_path / "new", FORMAT)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("family", "recipe", "skip", "message"),
    [
        ("mixtral", "w4a16", ["*.v_proj"], "joins it with .*v_proj', which is floating"),
        ("qwen3_5_text", "int8-static", ["*.in_proj_z"], "joins it with .*in_proj_z"),
        ("mixtral", replace(Recipe.of("fp8"), cuda_activations=None), [], "on float8 inputs"),
        ("mixtral", "w4a16", ["*.1.mlp.experts"], "packed experts beside floating ones"),
        ("mixtral", BINARY, [], "ignore the experts' tensor scales"),
        ("llama4_text", "w4a16", [], "experts', since transformers would look for other layers"),
    ],
)
def test_what_a_reader_would_refuse_or_misread_is_refused_before_the_work_and_after_it(
    family, recipe, skip, message, tmp_path
):
    with torch.device("meta"):
        empty = recent(family)
    with pytest.raises(ValueError, match=message):
        to_compressed_tensors.check_request(empty, Recipe.of(recipe), skip)
    batches = [text(1, 8)] if recipe == "int8-static" else None
    model = torchq.quantize_model(recent(family), recipe, skip=skip, calibration=batches)
    with pytest.raises(ValueError, match=message):
        export(model, tmp_path, FORMAT)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", ["w4a16", "int8", "int8-static", "fp8"])
def test_a_good_request_passes_and_leaves_the_empty_model_floating(recipe):
    with torch.device("meta"):
        empty, writer = recent("qwen3_next", torch.bfloat16), to_compressed_tensors
    skip = writer.layers_without_codes(empty)
    writer.check_request(empty, writer.exact_recipe(recipe, empty), skip)
    assert "model.layers.0.mlp.shared_expert_gate" in skip
    assert not any(isinstance(each, torchq.nn.Matrix) for each in empty.modules())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"*.1.mlp.experts": EIGHT_BITS}, "all experts by one scheme"),
        ({"*.k_proj": EIGHT_BITS}, "k_proj', which has another scheme"),
    ],
)
def test_mixes_that_a_reader_cannot_tell_apart_are_refused(overrides, message, tmp_path):
    model = torchq.quantize_model(recent("mixtral"), "w4a16", overrides=overrides)
    with pytest.raises(ValueError, match=message):
        export(model, tmp_path, FORMAT)
