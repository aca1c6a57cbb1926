"""Stacked experts compute what transformers' do on the decoded weights."""

import copy
import warnings

import pytest
import torch
from support import assert_same_bits
from tiny_decoders import EXACT, floating, hf, text
from tiny_models import RECIPES, relative_error

import torchq
from torchq import Activations, Recipe, Weights
from torchq.transformers import TorchQConfig

FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss"]


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def pair(source, recipe=EXACT, **options):
    layer = torchq.quantize_model(copy.deepcopy(source), recipe, **options)
    return layer, torchq.dequantize_model(copy.deepcopy(layer))


def routed(tokens, experts=6, chosen=2):
    weights, choices = torch.rand(tokens, experts).topk(chosen)
    return torch.randn(tokens, 96), choices, weights


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tokens", [0, 1, 2, 9, 700])
@torch.no_grad()
def test_any_number_of_tokens(family, tokens, kernels):
    layer, reference = pair(experts_of(floating(family, experts_implementation="eager")))
    call = routed(tokens)
    actual = layer.to(kernels)(*(each.to(kernels) for each in call)).cpu()
    torch.testing.assert_close(actual, reference(*call), rtol=1e-4, atol=1e-4)


ODD_RECIPES = {"no kernel": Recipe(Weights("int7", 24), Activations(block_size=24))}


@pytest.mark.parametrize("recipe", RECIPES | ODD_RECIPES)
@torch.no_grad()
def test_each_expert_is_a_linear_layer_of_the_recipe(recipe, kernels):
    layer, _ = pair(experts_of(floating("mixtral")), (RECIPES | ODD_RECIPES)[recipe])
    x, choices, _ = routed(14, chosen=3)
    every = layer.gate_up_proj_matrix._multiply(x, None, layer._cpu_input).unflatten(1, (6, -1))
    actual = layer._product("gate_up_proj", x[:, None], choices, layer._cpu_input)
    assert relative_error(actual, every[torch.arange(14)[:, None], choices]) < 1e-5


@torch.no_grad()
def test_a_token_reads_no_other_expert_and_may_choose_none_or_one_twice():
    layer, reference = pair(experts_of(floating("gpt_oss", experts_implementation="eager")))
    layer.gate_up_proj_matrix.scale.view(6, -1)[[0, 2, 4]] = torch.nan
    x, weights = torch.randn(2, 96), torch.rand(2, 2)
    actual = layer(x, torch.tensor([[3, 3], [6, 1]], dtype=torch.int32), weights)
    weights[1, 0] = 0
    expected = reference(x, torch.tensor([[3, 3], [5, 1]]), weights)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (torch.tensor([[0, 7]]), "expert 7 is out of range for a layer of 6"),
        (torch.tensor([[-1, 2]]), "expert -1 is out of range"),
        (torch.tensor([[0.0, 1.0]]), "int64 or int32"),
        (torch.tensor([[0, 1], [2, 3]]), "don't fit an input"),
    ],
)
def test_bad_choices_are_named(choices, message):
    layer, _ = pair(experts_of(floating("mixtral")))
    with pytest.raises((IndexError, RuntimeError), match=message):
        layer(torch.ones(1, 96), choices, torch.ones(1, 2))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_gradients_reach_the_input_the_router_and_the_biases(family):
    layer, reference = pair(experts_of(floating(family, experts_implementation="eager")))
    x, choices, weights = routed(7)

    def gradients(module):
        biases = [p for name, p in module.named_parameters() if name.endswith("bias")]
        given = [x.requires_grad_(), weights.requires_grad_(), *biases]
        return torch.autograd.grad(module(x, choices, weights).square().sum(), given)

    for actual, expected in zip(gradients(layer), gradients(reference), strict=True):
        assert relative_error(actual, expected) < 1e-5
    layer.double()
    arguments = x[:1].double().detach().requires_grad_(), choices[:1], weights[:1].double().detach()
    assert torch.autograd.gradcheck(layer, arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, arguments, fast_mode=True)


def test_export_and_compile_take_any_routing():
    layer, _ = pair(experts_of(floating("gpt_oss")), "int4")
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 3
    program, call = torch.export.export(layer, routed(5), dynamic_shapes=sizes), routed(11)
    assert_same_bits(program.module()(*call), layer(*call))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    x = call[0].requires_grad_()
    assert_same_bits(*(torch.autograd.grad(each(*call).sum(), x)[0] for each in (compiled, layer)))


def test_onnx_holds_the_decoded_experts():
    runtime = pytest.importorskip("onnxruntime")

    layer, call = pair(experts_of(floating("mixtral")))[0], routed(5)
    implementation = layer.config._experts_implementation
    with pytest.warns(UserWarning, match="no quantized form of"):
        program = torchq.onnx.export(layer, call, None)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    feeds = {given.name: x.numpy() for given, x in zip(session.get_inputs(), call, strict=True)}
    assert relative_error(torch.tensor(session.run(None, feeds)[0]), layer(*call)) < 1e-4
    assert layer.config._experts_implementation == implementation


def test_each_expert_is_calibrated_on_its_own_tokens():
    source, directions = experts_of(floating("mixtral")), torch.randn(2, 4, 96)
    # The tokens of the two experts lie in different subspaces.
    choices = torch.arange(2000)[:, None] % 2
    x, weights = (
        (torch.randn(2000, 1, 4) @ directions[choices[:, 0]])[:, 0] / 2,
        torch.ones(2000, 1),
    )
    right, swapped = (
        pair(source, "int4", calibration=[(x, each, weights)])[0] for each in (choices, 1 - choices)
    )
    errors = [
        torchq.report(m, source, (x, choices, weights)).output_error for m in (right, swapped)
    ]
    assert errors[0] < 0.7 * errors[1]


def test_a_rare_expert_is_not_fitted_to_its_few_tokens_and_an_unused_one_is_left_to_itself():
    source = experts_of(floating("mixtral"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        calibrated, _ = pair(source, "int4", calibration=[routed(60, experts=3, chosen=1)])
    plain, call = pair(source, "int4")[0], routed(3000, experts=3, chosen=1)
    errors = [torchq.report(each, source, call).output_error for each in (calibrated, plain)]
    assert errors[0] < 1.05 * errors[1]
    assert_same_bits(calibrated.down_proj[3:].dequantize(), plain.down_proj[3:].dequantize())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_is_quantized_as_it_is_read_and_then_saved(family, tmp_path):
    source, tokens, load = floating(family), text(2, 9), hf.AutoModelForCausalLM.from_pretrained
    source.save_pretrained(tmp_path / "float")
    expected = torchq.quantize_model(copy.deepcopy(source), "int4")(tokens).logits
    model = load(tmp_path / "float", quantization_config=TorchQConfig("int4"))
    assert_same_bits(model(tokens).logits, expected)
    assert isinstance(experts_of(model), (type(experts_of(source)),))
    assert experts_of(model).down_proj.qtype == "uint4"

    model.save_pretrained(tmp_path / "int4")
    loaded, problems = load(tmp_path / "int4", output_loading_info=True)
    assert not any(problems.values())
    assert_same_bits(loaded(tokens).logits, expected)
    torch.save(experts_of(model), tmp_path / "experts.pt")
    call = routed(3)
    again = torch.load(tmp_path / "experts.pt", weights_only=False)
    assert_same_bits(again(*call), experts_of(model)(*call))

    report = torchq.report(loaded, source, tokens)
    assert any("it is a router" in (row.reason or "") for row in report.rows)
    assert all(0 < row.weight_error < 0.1 for row in report.rows if row.kind.endswith("Experts"))
    loaded.dequantize()
    assert list(loaded.state_dict()) == list(source.state_dict())
    assert type(experts_of(loaded)) is type(experts_of(source))


def test_the_float_stacks_are_never_all_in_memory(tmp_path, monkeypatch):
    floating("mixtral").save_pretrained(tmp_path)
    finish, waiting = torchq._integrations.transformers.from_float.FloatLoading.finish, []

    def spy(loading, model):
        waiting.extend(name for name, p in model.named_parameters() if p.ndim == 3)
        finish(loading, model)
        waiting.append("finished")

    monkeypatch.setattr(torchq._integrations.transformers.from_float.FloatLoading, "finish", spy)
    hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=TorchQConfig("int4"))
    assert waiting == ["finished"]


def test_offloaded_experts_are_calibrated_alike():
    import accelerate

    source, tokens = floating("gpt_oss"), text(2, 9)
    expected = pair(source, "int4", calibration=[tokens])[0](tokens).logits
    model = torchq.quantize_model(
        accelerate.cpu_offload(source, "cpu"), "int4", calibration=[tokens]
    )
    assert_same_bits(model(tokens).logits, expected)


def test_training_rounds_as_the_converted_layer_does():
    layer, call = torchq.prepare_qat(experts_of(floating("gpt_oss")), "int4"), routed(20)
    expected = layer(*call)
    expected.sum().backward()
    assert layer.gate_up_proj.grad.any() and layer.down_proj.grad.any()
    assert relative_error(torchq.convert(layer)(*call), expected) < 2e-3


def test_lora_trains_beside_the_experts_or_decodes_those_that_it_targets():
    import peft

    model, tokens = pair(floating("qwen3_moe"), "int4")[0], text(2, 9)
    beside = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"]))
    assert isinstance(experts_of(beside.model), torchq.nn.Experts)
    assert not [name for name, _ in experts_of(beside.model).named_parameters()]
    config = peft.LoraConfig(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    with pytest.warns(UserWarning, match="Qwen3MoeExperts that it wraps is no longer quantized"):
        within = peft.get_peft_model(model, config)
    for each, count in ((beside, 2), (within, 7)):
        each(tokens, labels=tokens).loss.backward()
        assert sum(bool(p.grad.any()) for n, p in each.named_parameters() if "lora_B" in n) == count


@torch.no_grad()
def test_llama_4_which_copies_each_token_for_every_expert():
    sizes = {"vocab_size": 61, "hidden_size": 64, "intermediate_size": 40, "head_dim": 16}
    config = hf.Llama4TextConfig(**sizes, num_hidden_layers=1, initializer_range=0.2)
    source, tokens = hf.Llama4ForCausalLM(config).eval(), text(2, 9)
    model, reference = pair(source, calibration=[tokens])
    assert isinstance(model.model.layers[0].feed_forward.experts, torchq.nn.Experts)
    assert relative_error(model(tokens).logits, reference(tokens).logits) < 1e-5
    assert relative_error(model(tokens).logits, source(tokens).logits) < 0.1
