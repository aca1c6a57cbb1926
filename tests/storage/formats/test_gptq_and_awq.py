"""GPTQ and AWQ checkpoints, made of layers that auto-round has packed."""

import copy
import json
from functools import partial

import pytest
import torch
from other_tools import assert_is_ordinary, weights_of
from packed_layers import PATH, digest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_decoders import error, floating, fused, hf, served, text
from torch.testing import assert_close

import torchq
from torchq._cli.main import main
from torchq.transformers import export, load

pytestmark = pytest.mark.filterwarnings("error:torchq")

PACKED, DIGESTS = load_file(PATH), safe_open(PATH, "pt").metadata()
SQUARE = {"hidden_size": 64, "intermediate_size": 64}
SQUARE |= {"num_attention_heads": 2, "num_key_value_heads": 2}
SCATTERED = "v1-4-scattered"


def checkpoint(folder, variant, family="llama", others=(), change=None, **settings):
    """Gives every linear layer of the blocks this variant's tensors, or those of `others`."""
    floating(family, **SQUARE).save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    for name in [n for n, x in tensors.items() if ".layers." in n and x.shape == (64, 64)]:
        layer = name.removesuffix(".weight")
        own = dict(others).get(layer.rpartition(".")[2], variant)
        del tensors[name]
        tensors |= {layer + n[len(own) :]: x for n, x in PACKED.items() if n.startswith(f"{own}.")}
    tensors = {name: x.clone() for name, x in tensors.items()}
    if change:
        change(tensors)
    save_file(tensors, path)
    version, bits, *rest = variant.split("-")
    known = {"quant_method": "gptq", "bits": int(bits), "group_size": -1 if "rows" in rest else 32}
    known |= {"v1": {}, "v2": {"checkpoint_format": "gptq_v2"}, "awq": {"quant_method": "awq"}}[
        version
    ]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": known | settings})
    )
    return folder


@pytest.mark.parametrize("variant", sorted(DIGESTS))
def test_the_weights_are_those_of_the_format_s_own_reader(variant, tmp_path):
    model = load(checkpoint(tmp_path / "theirs", variant))
    layer = model.model.layers[1].mlp.down_proj
    assert isinstance(layer, torchq.nn.Linear) and digest(layer.weight + 0) == DIGESTS[variant]
    assert layer.matrix.qtype.startswith("int") == ("symmetric" in variant)
    assert_is_ordinary(model, tmp_path / "ours")


@pytest.mark.parametrize("inputs", [None, torchq.Activations(block_size=32)])
@torch.no_grad()
def test_layers_that_share_an_input_may_each_have_their_own_order(inputs, tmp_path):
    others = {"k_proj": f"{SCATTERED}-again", "v_proj": "v1-4", "o_proj": "v1-8"}
    folder = checkpoint(tmp_path, SCATTERED, others=others, dynamic={".*o_proj": {"bits": 8}})
    model, x = load(folder, cpu_activations=inputs), text(2, 40)
    reference = torchq.dequantize_model(copy.deepcopy(model))
    assert torchq.report(model, reference).worst(1)[0].weight_error == 0
    assert (error(expected := model(x).logits, reference(x).logits) > 1e-3) == bool(inputs)
    with served():
        assert error(fused(model)(x).logits, expected) < (0.1 if inputs else 1e-3)


@pytest.mark.torchscript
def test_a_reordered_layer_scripts_saves_and_refuses_exports(tmp_path):
    model, x = load(checkpoint(tmp_path / "theirs", SCATTERED)), torch.randn(3, 64)
    layer = model.model.layers[0].mlp.up_proj
    assert torch.equal(torch.jit.script(layer)(x), layer(x))
    with pytest.raises(RuntimeError, match="64"):
        layer(torch.randn(3, 65))
    torchq.save(layer, path := tmp_path / "layer")
    assert torch.equal(torchq.load(torch.nn.Linear(64, 64), path)(x), layer(x))
    with pytest.raises(ValueError, match="reordered its inputs"):
        export(model, tmp_path / "out", "compressed-tensors", tokenizer=False)
    layer.input_order[0] = 64
    torchq.save(layer, path)
    with pytest.raises(ValueError, match="damaged: input_order"):
        torchq.load(torch.nn.Linear(64, 64), path)


def test_each_expert_s_layers_go_to_their_place_in_the_stack(tmp_path):
    def rescale(tensors):
        tensors["model.layers.0.block_sparse_moe.experts.4.w3.scales"] *= 2

    others = {"w3": "v1-4-symmetric"}
    model = load(checkpoint(tmp_path / "theirs", "v1-4", "mixtral", others, rescale))
    gates, values = weights_of(model)["model.layers.0.mlp.experts.gate_up_proj"].chunk(2, 1)
    assert digest(gates[4]) == DIGESTS["v1-4"] and torch.equal(values[4], 2 * values[3])
    assert digest(values[3]) == DIGESTS["v1-4-symmetric"]
    assert_is_ordinary(model, tmp_path / "ours")
    with pytest.raises(ValueError, match="their own order of inputs"):
        load(checkpoint(tmp_path / "scattered", SCATTERED, "mixtral"))


@pytest.mark.filterwarnings("ignore:torchq")
def test_lora_trains_on_it_and_merges(tmp_path):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model, x = peft.get_peft_model(load(checkpoint(tmp_path, SCATTERED)), config), text(2, 16)
    assert model.peft_config["default"].base_model_name_or_path == str(tmp_path)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(20):
        losses.append(model(x, labels=x).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    with pytest.raises(ValueError, match="merge them"):
        export(model, tmp_path / "out", "gguf")
    expected = model(x).logits
    assert error(torchq.dequantize_model(model).merge_and_unload()(x).logits, expected) < 1e-4


def test_it_takes_from_pretrained_s_arguments(tmp_path):
    folder, x = checkpoint(tmp_path / "theirs", SCATTERED), text(1, 9)
    devices = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    devices |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    plain = load(folder, dtype=torch.bfloat16)
    offloaded = load(folder, dtype=torch.bfloat16, device_map=devices, offload_folder=tmp_path)
    assert offloaded.model.layers[1].mlp.up_proj.matrix.codes.is_meta
    assert torch.equal(offloaded(x).logits, plain(x).logits) and plain.dtype == torch.bfloat16
    classifier = load(folder, architectures=["LlamaForSequenceClassification"], num_labels=3)
    assert classifier(x).logits.shape == (1, 3) and classifier.score.weight.requires_grad


def test_an_old_checkpoint_with_a_file_of_settings_and_empty_biases_loads(tmp_path, capsys):
    def add_biases(tensors):
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(64)

    folder = checkpoint(tmp_path, "v1-3", "granite", change=add_biases)
    expected, config = load(folder), json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    del settings["quant_method"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text(json.dumps(settings), "utf-8-sig")
    (folder / "model.safetensors").rename(folder / "gptq_model-3bit-32g.safetensors")
    model, report = load(folder, output_loading_info=True)
    assert_close(weights_of(model), weights_of(expected), rtol=0, atol=0)
    assert not report["unexpected_keys"]
    main(["inspect", str(folder)])
    assert "uint3 in blocks of 32" in capsys.readouterr().out


UP = "model.layers.1.mlp.up_proj"


def changing(role, change):
    return {
        "change": lambda tensors: tensors.update({f"{UP}.{role}": change(tensors[f"{UP}.{role}"])})
    }


def adding(name):
    return {"change": lambda tensors: tensors.update({name: torch.full((64,), 2.0)})}


def without(name):
    return {"change": lambda tensors: tensors.pop(name)}


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("v1-4", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("awq-4", {"version": "GEMV"}, "version is 'GEMV'"),
        ("v1-4", {"quant_method": "hqq"}, "quantized by 'hqq'"),
        ("v1-4", {"bits": 8}, "don't fit codes of 8 bits"),
        ("v1-4", {"group_size": 16}, "2 scales for 64 weights"),
        ("v1-4", {"dynamic": 5}, "quantization_config of .* is damaged"),
        (
            "v1-4",
            without(f"{UP}.qzeros"),
            "up_proj.* has no qzeros",
        ),
        ("v1-4", without("model.norm.weight"), "lacks 1 of its"),
        ("v1-4", {"desc_act": True} | without(f"{UP}.g_idx"), "up_proj.* has no g_idx"),
        ("v1-4", {"hadamard": True}, "whose hadamard is True"),
        ("v1-4", {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "whose adapter is"),
        ("v1-4", {"pack_dtype": "int16"}, "whose pack_dtype is 'int16'"),
        ("v1-5", {"meta": {"quantizer": ["gptqmodel:7.3.0"]}}, "5 bits in planes"),
        ("v1-4-symmetric", {"sym": True, "checkpoint_format": "gptq_v2"}, "at 8, but they are 7"),
        ("v1-4", changing("qzeros", lambda x: x | -1 << 12), "has put ones"),
        ("awq-4", adding("model.layers.0.mlp.gelu_impl.scales"), "gelu_impl.scales"),
        ("awq-4", adding("model.layers.1.mlp.act.scales"), "act.scales"),
        ("v1-4", adding(f"{UP}.pre_quant_scale"), "pre_quant_scale"),
        ("v1-4", adding("model.rotation"), "model.rotation"),
        ("v1-4", changing("g_idx", lambda x: x + 1), "g_idx does not put 32 inputs"),
        ("v1-4", changing("scales", lambda x: x / 0), "not finite"),
        ("v1-4", changing("qweight", lambda x: x.long()), "qweight is torch.int64"),
        ("awq-4", changing("qzeros", lambda x: x[:1]), r"shape \[1, 8\], not \[2, 8\]"),
    ],
)
def test_a_variant_or_damage_gets_an_error_that_names_the_cause(
    variant, options, message, tmp_path
):
    with pytest.raises(ValueError, match=f"^torchq: .*{message}"):
        load(checkpoint(tmp_path, variant, **options))


def test_a_file_that_is_cut_short_is_named_and_a_wrapped_zero_point_is_told(tmp_path):
    folder = checkpoint(tmp_path, "v1-4", **changing("qzeros", lambda x: x | 15))
    with pytest.warns(UserWarning, match="zero points of 0"):
        assert (load(folder).get_submodule(UP).matrix.zero_point[::8] == 0).all()
    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut short"):
        load(folder)


@pytest.mark.parametrize(
    ("bits", "writer", "subtracted"),
    [
        (2, "gptqmodel:2.2.0", [0x55555555] * 4),
        (4, ["optimum:1.24.0", "gptqmodel:7.1.0"], [0x11111111] * 8),
        (8, ["gptqmodel:0.9.9"], [0x01010101] * 16),
        (3, ["gptqmodel:6.0.3"], [0x24924924, 0x92492492, 0x49249249] * 2),
    ],
)
def test_gptqmodel_s_version_1_borrows_across_zero_points(bits, writer, subtracted, tmp_path):
    def with_zeros(tensors, subtracted=(0,)):
        for name in (name for name in tensors if name.endswith("qzeros")):
            tensors[name] = (tensors[name] & -1 << bits) - torch.tensor(subtracted).int()

    expected = load(checkpoint(tmp_path / "v2", f"v2-{bits}", change=with_zeros))
    assert expected.get_submodule(UP).matrix.zero_point[0, 0] == 0
    settings = {"checkpoint_format": "gptq", "sym": False, "meta": {"quantizer": writer}}
    change = partial(with_zeros, subtracted=subtracted)
    model = load(checkpoint(tmp_path / "v1", f"v2-{bits}", change=change, **settings))
    assert torch.equal(model.get_submodule(UP).weight + 0, expected.get_submodule(UP).weight + 0)


def test_settings_that_say_only_how_the_codes_were_chosen_are_passed(tmp_path):
    stated = hf.GPTQConfig(4, group_size=32, desc_act=True, sym=False).to_dict()
    stated |= {"meta": {"quantizer": ["gptqmodel:7.0.0"]}, "pack_dtype": "int32", "iters": 200}
    model = load(checkpoint(tmp_path, "v1-3", **stated | {"bits": 3}))
    assert digest(model.get_submodule(UP).weight + 0) == DIGESTS["v1-3"]
    stated = hf.AwqConfig(group_size=32).to_dict()
    model = load(checkpoint(tmp_path, "awq-4", **stated))
    assert digest(model.get_submodule(UP).weight + 0) == DIGESTS["awq-4"]


def test_an_expert_that_is_out_of_place_is_refused(tmp_path):
    def renumber(tensors):
        for name in [name for name in tensors if ".experts.0." in name]:
            tensors[name.replace(".experts.0.", ".experts.6.")] = tensors.pop(name)

    with pytest.raises(ValueError, match="some of its experts are missing"):
        load(checkpoint(tmp_path, "v1-4", "mixtral", change=renumber))


@pytest.mark.parametrize(
    ("variant", "settings"),
    [("v1-4", {"pack_impl": "cpu"}), ("awq-4", {"pack_impl": "cpu", "dynamic": {"-:.*gate$": {}}})],
)
def test_gptqmodel_s_harmless_settings_are_accepted(variant, settings, tmp_path):
    model = load(checkpoint(tmp_path, variant, **settings))
    assert digest(model.model.layers[1].mlp.down_proj.weight + 0) == DIGESTS[variant]
