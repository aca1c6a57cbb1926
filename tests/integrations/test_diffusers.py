"""torchq as a quantization method of diffusers, for models, pipelines and their adapters."""

import copy
import json
import pickle
import subprocess
import sys

import diffusers
import peft
import pytest
import torch
import transformers as hf
from other_tools import byte_tokenizer
from tiny_models import relative_error

import torchq
from torchq.diffusers import TorchQConfig

pytestmark = pytest.mark.xdist_group("diffusers")
UNet, Flux = diffusers.UNet2DConditionModel, diffusers.FluxTransformer2DModel


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def unet():
    return UNet(
        sample_size=8,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    ).eval()


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    widths = {"attention_head_dim": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return Flux(in_channels=16, axes_dims_rope=(4, 6, 6), **sizes, **widths).eval()


def inputs_of(model):
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    shared = {"timestep": torch.tensor([0.5]), "encoder_hidden_states": randn(1, 5, 32)}
    if isinstance(model, UNet):
        return shared | {"sample": randn(1, 4, 8, 8)}
    places = {"img_ids": randn(9, 3), "txt_ids": randn(5, 3)}
    return shared | places | {"hidden_states": randn(1, 9, 16), "pooled_projections": randn(1, 32)}


def output(model):
    return model(**inputs_of(model)).sample


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def is_quantized(model):
    return any(isinstance(each, torchq.nn.Matrix) for each in model.modules())


@pytest.mark.parametrize("shard", ["10GB", "60KB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("build", "recipe"), [(unet, "int8"), (flux, "int4"), (flux, "rot4")])
def test_a_model_is_quantized_as_it_loads_and_saves_whole(tmp_path, build, recipe, dtype, shard):
    (source := build()).save_pretrained(tmp_path / "float", max_shard_size=shard)
    load = type(source).from_pretrained
    model = load(tmp_path / "float", quantization_config=TorchQConfig(recipe), dtype=dtype)
    expected = output(torchq.quantize_model(load(tmp_path / "float", dtype=dtype), recipe))
    assert is_quantized(model) and torch.equal(output(model), expected)
    model.save_pretrained(tmp_path / "saved", max_shard_size=shard)
    again, report = load(tmp_path / "saved", dtype=dtype, output_loading_info=True)
    assert torch.equal(output(again), expected) and not any(report.values())


@pytest.mark.parametrize("change", ["whole", "one layer", "fused", "pickled"])
def test_a_model_that_was_quantized_in_any_other_way_saves_whole(tmp_path, change):
    model = unet()
    torchq.quantize_model(model.conv_in if change == "one layer" else model)
    expected = output(model)
    saved = {"fused": torchq.fuse, "pickled": lambda x: pickle.loads(pickle.dumps(x))}
    saved.get(change, lambda x: x)(model).save_pretrained(tmp_path)
    again = UNet.from_pretrained(tmp_path, device_map="cpu")
    assert is_quantized(again) and torch.equal(output(again), expected)
    assert torch.equal(output(pickle.loads(pickle.dumps(again))), expected)
    assert relative_error(output(again.to(torch.bfloat16)).float(), expected) < 0.1


def test_it_saves_whole_without_the_import_and_then_refuses_to_load_without_it(tmp_path):
    unet().save_pretrained(tmp_path)
    start = "import sys; from diffusers import UNet2DConditionModel as U; name = sys.argv[1]; "

    def run(program):
        command = [sys.executable, "-c", start + program, tmp_path]
        return subprocess.run(command, capture_output=True, text=True).stderr

    run(
        "import torchq; torchq.quantize_model(U.from_pretrained(name)).save_pretrained(name + '/q')"
    )
    expected = output(torchq.quantize_model(UNet.from_pretrained(tmp_path)))
    assert torch.equal(output(UNet.from_pretrained(tmp_path / "q")), expected)
    assert "Unknown quantization type, got torchq" in run("U.from_pretrained(name + '/q')")


def test_a_model_that_is_floating_again_saves_as_a_float_one(tmp_path):
    torchq.quantize_model(unet()).save_pretrained(tmp_path / "saved")
    (model := UNet.from_pretrained(tmp_path / "saved")).dequantize()
    model.save_pretrained(tmp_path / "float")
    assert "quantization_config" not in json.loads((tmp_path / "float/config.json").read_text())
    assert_same_state(UNet.from_pretrained(tmp_path / "float"), model)


def test_a_config_takes_calibration_and_skip(tmp_path):
    (source := flux()).save_pretrained(tmp_path)
    options = {"calibration": [inputs_of(source)], "skip": "proj_out"}
    model = Flux.from_pretrained(tmp_path, quantization_config=TorchQConfig("int4", **options))
    assert not is_quantized(model.proj_out)
    assert_same_state(
        model, torchq.quantize_model(Flux.from_pretrained(tmp_path), "int4", **options)
    )


def test_what_would_lose_weights_is_refused(tmp_path):
    model = torchq.quantize_model(flux())
    with pytest.raises(ValueError, match="only as safetensors"):
        model.save_pretrained(tmp_path, safe_serialization=False)
    model.save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    with pytest.raises(ValueError, match="checksum is wrong"):
        Flux.from_pretrained(tmp_path)
    flux().save_config(tmp_path)
    with pytest.raises(ValueError, match=r"lack \d+ of the model's weights"):
        Flux.from_pretrained(tmp_path, quantization_config=TorchQConfig())


def stable_diffusion():
    (tokenizer := byte_tokenizer()).add_special_tokens({"pad_token": "<pad>"})
    tokenizer.model_max_length = 16
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = hf.CLIPTextConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(),
        hf.CLIPTextModel(text).eval(),
        tokenizer,
        unet(),
        scheduler,
        None,
        None,
        requires_safety_checker=False,
    )


def image(pipeline):
    generator = torch.Generator().manual_seed(0)
    return pipeline("a cat", num_inference_steps=2, generator=generator, output_type="pt").images


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_whole_pipeline_is_quantized_saved_and_fused(tmp_path, is_mapped):
    (source := stable_diffusion()).save_pretrained(tmp_path / "float")
    each = {"unet": TorchQConfig(), "text_encoder": torchq.transformers.TorchQConfig()}
    every = {"quant_backend": "torchq", "quant_kwargs": {"recipe": "int8"}}
    config = diffusers.PipelineQuantizationConfig(**{"quant_mapping": each} if is_mapped else every)
    load = diffusers.DiffusionPipeline.from_pretrained
    pipeline = load(tmp_path / "float", quantization_config=config)
    parts = pipeline.unet, pipeline.text_encoder, pipeline.vae
    assert list(map(is_quantized, parts)) == [True, True, not is_mapped]
    expected = image(pipeline)
    assert 0 < relative_error(expected, image(source)) < 0.05
    pipeline.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved")
    assert torch.equal(image(again), expected)
    again.unet = torchq.fuse(again.unet)
    assert relative_error(image(again), expected) < 0.05


def adapter_for(model, targets):
    model = copy.deepcopy(model)
    model.add_adapter(peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    for each in (state := peft.get_peft_model_state_dict(model)).values():
        each.mul_(2)
    return state, output(model)


def flux_pipeline(model):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, None, None, None, None, None, model)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("part", ["unet", "transformer"])
def test_a_pipeline_loads_and_unloads_lora_weights(tmp_path, part, is_fused):
    pipeline = stable_diffusion() if part == "unet" else flux_pipeline(flux())
    state, expected = adapter_for(model := getattr(pipeline, part), ["to_q", "to_v", "to_out.0"])
    pipeline.save_lora_weights(tmp_path, **{f"{part}_lora_layers": state})
    torchq.quantize_model(model)
    setattr(pipeline, part, model := torchq.fuse(model) if is_fused else model)
    plain = output(model)
    for name in ("first", "second"):
        pipeline.load_lora_weights(tmp_path, adapter_name=name)
    pipeline.set_adapters("second")
    assert relative_error(output(model), expected) < 0.3 * relative_error(plain, expected)
    pipeline.unload_lora_weights()
    assert torch.equal(output(model), plain)


def test_a_flux_adapter_that_widens_the_input_is_applied(tmp_path):
    torchq.quantize_model(flux()).save_pretrained(tmp_path)
    pipeline = flux_pipeline(model := Flux.from_pretrained(tmp_path))
    x, a, b = torch.randn(3, 32), torch.randn(4, 32), torch.randn(32, 4)
    expected = model.x_embedder(x[:, :16]) + x @ a.T @ b.T
    pipeline.load_lora_weights(
        {f"transformer.x_embedder.lora_{k}.weight": v for k, v in (("A", a), ("B", b))}
    )
    assert relative_error(model.x_embedder(x), expected) < 0.01


def test_what_an_adapter_would_spoil_is_refused_before_any_change(tmp_path):
    pipeline = stable_diffusion()
    plain = torchq.quantize_model(pipeline.unet, skip="conv_in")
    expected = output(plain)
    plain.add_adapter(peft.LoraConfig(target_modules=["conv_in", "to_q"], init_lora_weights=False))
    for each in (pipeline, plain):
        with pytest.raises(ValueError, match="before you quantize"):
            each.fuse_lora()
    with pytest.raises(ValueError, match="unload the adapter"):
        plain.save_pretrained(tmp_path)
    pipeline.unload_lora_weights()
    assert torch.equal(output(plain), expected)


def test_a_single_file_is_quantized_as_it_loads(tmp_path):
    (source := flux()).save_pretrained(tmp_path)
    file = str(tmp_path / "diffusion_pytorch_model.safetensors")
    model = Flux.from_single_file(file, config=str(tmp_path), quantization_config=TorchQConfig())
    assert_same_state(model, torchq.quantize_model(source))


def test_a_library_that_cannot_be_wrapped_stops_no_other_model(monkeypatch):
    monkeypatch.setitem(torchq._integrations._SAVERS, "diffusers", "torchq.absent")
    with pytest.warns(UserWarning, match="this release of diffusers can't save"):
        assert is_quantized(torchq.quantize_model(torch.nn.Linear(8, 8)))
