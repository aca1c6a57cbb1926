"""Each kind of architecture gives the unfused logits, with its costly ops in the engine."""

import copy

import pytest
import torch
from support import ISAS
from tiny_decoders import (
    EXACT,
    error,
    floating,
    fused,
    hf,
    in_pieces,
    left_by,
    served,
    text,
)

import torchq
from benchmarks.fusion.sweep import COSTLY, Call, error_of, logits_of
from benchmarks.models.tiny_configs import build, inputs_for, plain_tokens

CLOSE = 2e-3
SCANS = {
    "qwen3_5_text": {"DeltaRule", "ShortConvolution"},
    "granitemoehybrid": {"StateSpace", "ShortConvolution", "Experts"},
    "lfm2": {"ShortConvolution"},
    "jamba": {"StateSpace", "ShortConvolution", "Experts"},
}
MIXTURES = ["qwen3_5_moe_text", "gemma4_text", "deepseek_v3", "gpt_oss", "qwen2_moe"]
DENSE = ["gemma2", "smollm3", "ministral3", "olmo3", "gpt2", "gpt_neox", "phi", "bloom", "mpt"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(model_type, group="causal", dtype=torch.float32):
    ordinary = torchq.quantize_model(build(model_type, group).to(dtype), EXACT)
    return fused(copy.deepcopy(ordinary)), ordinary


def tokens_of(*shape):
    return plain_tokens(*shape, generator=torch.default_generator)


def kinds_of(graphs):
    steps = (step for graph in graphs for program in graph.programs for step in program)
    return {type(step.kind).__name__ for step in steps}


def assert_native(graphs, kinds=()):
    assert not {each for graph in graphs for each in graph.left if each[0] in COSTLY}
    assert kinds_of(graphs) >= {"Attention", *kinds}


def assert_same_search(model, ordinary, inputs, **options):
    options |= {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (each.generate(**inputs, **options) for each in (model, ordinary))
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < CLOSE


@pytest.mark.parametrize("model_type", [*SCANS, *MIXTURES, *DENSE])
def test_a_padded_batch_is_generated_by_the_engine(model_type):
    (model, ordinary), call = pair(model_type), Call((11, 4), 4)
    with served() as graphs:
        assert error_of(logits_of(model, call), logits_of(ordinary, call)) < CLOSE
    assert_native(graphs, SCANS.get(model_type, ["Experts"] * (model_type in MIXTURES)))
    # The head's own scale or softcap may be a second program.
    assert len(set(graphs)) <= 2 and len(graphs[-1].programs) <= 2


@pytest.mark.parametrize("model_type", SCANS)
def test_a_hybrid_keeps_its_states_through_beams_and_chunks(model_type):
    model, ordinary = pair(model_type)
    inputs = inputs_for(model, [13, 6])
    with served() as graphs:
        assert_same_search(model, ordinary, inputs, num_beams=3)
        assert_same_search(model, ordinary, inputs, prefill_chunk_size=5)
    assert_native(graphs, SCANS[model_type])


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "granitemoehybrid", "lfm2"])
def test_a_hybrid_takes_back_rejected_drafts(model_type):
    model, ordinary = pair(model_type)
    assistant = pair("llama")[0]
    # Older releases of transformers refuse any assistant for a model that has this flag.
    model._is_stateful = False
    tokens = tokens_of(1, 9)
    with served() as graphs:
        actual = model.generate(tokens, max_new_tokens=10, assistant_model=assistant)
    assert torch.equal(actual, ordinary.generate(tokens, max_new_tokens=10))
    assert_native(graphs, SCANS[model_type])


@pytest.mark.parametrize("model_type", SCANS)
def test_scans_on_each_instruction_set_and_over_several_passes(model_type):
    model, ordinary = pair(model_type)
    tokens, sizes = tokens_of(2, 403), [401, 1, 1]
    expected = in_pieces(ordinary, tokens, sizes)
    for isa in ISAS:
        torchq._library.native.use_isa(isa)
        with served() as graphs:
            errors = (in_pieces(model, tokens, sizes) - expected).norm(dim=-1)
        # Among so many tokens, a few may have experts that are tied within rounding.
        share = 0.99 if "Experts" in SCANS[model_type] else 1.0
        assert (errors / expected.norm(dim=-1)).quantile(share) < CLOSE
        assert_native(graphs, SCANS[model_type])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "gpt2"])
def test_a_16_bit_model_is_as_close_to_float32_as_before(model_type, dtype):
    (model, ordinary), call = pair(model_type, dtype=dtype), Call((11, 4), 4)
    exact = logits_of(copy.deepcopy(ordinary).to(torch.float32), call)
    with served() as graphs:
        actual = logits_of(model, call)
    assert error_of(actual, exact) < error_of(logits_of(ordinary, call), exact) + CLOSE
    assert_native(graphs, SCANS.get(model_type, ()))


@pytest.mark.parametrize("model_type", ["whisper", "t5", "bart"])
def test_an_encoder_decoder_searches_with_beams(model_type):
    model, ordinary = pair(model_type, "seq2seq")
    for lengths, beams in (([9, 5], 3), ([7], 1)):
        inputs = inputs_for(model, lengths)
        with served() as graphs:
            assert_same_search(model, ordinary, inputs, num_beams=beams)
        # This recipe leaves Whisper's two convolutions floating.
        assert left_by(graphs) & COSTLY <= {"conv1d"} and "Attention" in kinds_of(graphs[:1])
        assert graphs[0] in model.get_encoder().forward.graphs
        assert "ReadCache" not in kinds_of(graphs) and len(graphs[-1].programs) <= 2


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "smolvlm", "gemma4"])
def test_a_vision_tower_runs_in_the_engine(model_type):
    model, ordinary = pair(model_type, "vision")
    with served() as graphs:
        assert_same_search(model, ordinary, inputs_for(model, [7, 4]))
    assert_native(graphs)
    tower = (each for name, each in model.named_modules() if "vis" in name and "attn" in name)
    matrices = {id(each.matrix) for each in tower if isinstance(each, torchq.nn.Linear)}
    assert matrices and matrices <= {each for graph in graphs for each in graph.matrices}


def test_images_of_new_sizes_need_no_new_graph():
    model, ordinary = pair("qwen3_vl", "vision")
    counts = []
    with served() as graphs:
        for aspect in (2, 3, 5, 7):
            assert_same_search(model, ordinary, inputs_for(model, [5 + aspect], aspect=aspect))
            counts.append(len(set(graphs)))
    assert_native(graphs)
    assert counts[1] == counts[-1]


def test_a_floating_layer_is_a_step():
    ordinary = torchq.quantize_model(floating(), EXACT, skip=["*.1.mlp.up_proj", "*.0.*.k_proj"])
    model, tokens = fused(copy.deepcopy(ordinary)), text(2, 12)
    with served() as graphs:
        assert error(in_pieces(model, tokens, [10, 1, 1]), ordinary(tokens).logits) < CLOSE
    assert_native(graphs, ["FloatLinear"])
    assert len(graphs[-1].programs) == 1


@pytest.mark.parametrize("fuses_first", [False, True])
def test_adapters_are_switched_and_disabled_with_no_new_graph(fuses_first):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config, "a")
        model.add_adapter("b", copy.deepcopy(config))
        return model.eval()

    def logits(model):
        found = []
        for name in "ab":
            model.set_adapter(name)
            found.append(model(tokens).logits)
        with model.disable_adapter():
            return torch.stack([*found, model(tokens).logits])

    base, tokens = torchq.quantize_model(floating(), EXACT), text(2, 6)
    expected = logits(adapted(copy.deepcopy(base)))
    assert error(expected, expected.roll(1, 0)) > 0.1
    model = adapted(fused(base)) if fuses_first else fused(adapted(base))
    with served() as graphs:
        for _ in range(3):
            assert error(logits(model), expected) < CLOSE
    assert_native(graphs, ["FloatLinear"])
    assert len(set(graphs)) == 3 and {len(graph.programs) for graph in graphs} == {1}


class HandWrittenAttention(hf.models.llama.modeling_llama.LlamaAttention):
    """Is written as remote code often is, with its own products, mask and softmax."""

    def forward(self, hidden_states, **options):
        sequences, tokens, _ = hidden_states.size()
        query, key, value = (
            layer(hidden_states).view(sequences, tokens, -1, self.head_dim).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        cache = next(each for each in options.values() if isinstance(each, hf.Cache))
        key, value = cache.update(key, value, self.layer_idx)
        key, value = (x.repeat_interleave(self.num_key_value_groups, dim=1) for x in (key, value))
        scores = query @ key.transpose(2, 3) / self.head_dim**0.5
        is_later = torch.ones(tokens, key.size(2), dtype=torch.bool).triu(key.size(2) - tokens + 1)
        weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)
        result = (weights @ value).transpose(1, 2).reshape(sequences, tokens, -1)
        return self.o_proj(result), None


class Subclass(hf.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits / 3
        return output


class Erfinv(torch.nn.Module):
    def forward(self, x):
        return torch.erfinv(0.9 * x.tanh())


def test_a_subclass_with_attention_of_its_own():
    ordinary = torchq.quantize_model(floating(), EXACT)
    ordinary.__class__ = Subclass
    for block in ordinary.model.layers:
        block.self_attn.__class__ = HandWrittenAttention
    model, tokens = fused(copy.deepcopy(ordinary)), text(2, 12)
    with served() as graphs:
        assert error(in_pieces(model, tokens, [9, 1, 2]), ordinary(tokens).logits) < CLOSE
    assert_native(graphs)
    assert "ReadCache" not in kinds_of(graphs)


def test_an_unknown_op_costs_only_itself():
    ordinary, tokens = torchq.quantize_model(floating(), EXACT), text(2, 12)
    with served() as plain:
        fused(copy.deepcopy(ordinary))(tokens)
    ordinary.model.layers[0].mlp.act_fn = Erfinv()
    with served() as graphs:
        actual = fused(copy.deepcopy(ordinary))(tokens).logits
    assert error(actual, ordinary(tokens).logits) < CLOSE
    assert left_by(graphs) - left_by(plain) == {"erfinv"}
    assert len(graphs[0].programs) == len(plain[0].programs) + 1
