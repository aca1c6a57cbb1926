"""The native loops choose what transformers' own would, from the very same logits."""

import copy
import logging
import pickle
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support import ISAS
from tiny_decoders import VOCABULARY, cache_of, floating, fused, hf, served, text, using

import torchq
from benchmarks.models.tiny_configs import build, inputs_for
from torchq._integrations.transformers.fusing.calls import Call
from torchq._runtime.fused import FusedForward

RECORDED = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def model_of(family="llama", recipe="int8", dtype=torch.float32, **changes):
    return fused(torchq.quantize_model(floating(family, **changes).to(dtype), recipe))


def own_loop():
    """The fused model's logits don't vary, so transformers' loop is an exact reference."""
    return mock.patch.object(Call, "is_native", return_value=False)


@contextmanager
def calls_of_forward():
    own = FusedForward.__call__
    with mock.patch.object(FusedForward, "__call__", autospec=True, side_effect=own) as calls:
        yield calls


def padded_batch():
    tokens, mask = text(3, 9), torch.ones(3, 9, dtype=torch.long)
    mask[0, :5] = mask[2, :1] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def assert_as_own_loop(model, inputs, **options):
    options = {"max_new_tokens": 14} | RECORDED | options
    actual = model.generate(**inputs, **options)
    with own_loop():
        expected = model.generate(**inputs, **options)
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    for name in {"sequences", "logits", "beam_indices"} & actual.keys():
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0)
    for name in {"scores", "sequences_scores"} & actual.keys():
        torch.testing.assert_close(actual[name], expected[name])
    assert cache_of(actual).get_seq_length() == cache_of(expected).get_seq_length()
    return actual


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": list(range(20, 28))},
        {"eos_token_id": list(range(2, 50)), "min_new_tokens": 5},
        {"eos_token_id": list(range(2, 50)), "min_length": 13},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1, "renormalize_logits": True},
        {"suppress_tokens": [*range(3, 40), 999], "begin_suppress_tokens": list(range(40, 58))},
        {"forced_eos_token_id": 7},
        {"bad_words_ids": [[5], [6, 7]], "sequence_bias": [[[9], 3.0]], "guidance_scale": 1.5},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("beams", [1, 3])
def test_processors_and_ends_are_those_of_transformers(options, beams, dtype):
    if beams > 1 and dtype == torch.bfloat16:
        # Beams with equal scores come in no promised order, so only the first step is compared.
        options = options | {"max_new_tokens": 1, "forced_eos_token_id": None}
        model, inputs = model_of(dtype=dtype), padded_batch()
        actual = model.generate(**inputs, num_beams=beams, **RECORDED, **options)
        with own_loop():
            expected = model.generate(**inputs, num_beams=beams, **RECORDED, **options)
        torch.testing.assert_close(actual.scores, expected.scores)
    else:
        assert_as_own_loop(model_of(dtype=dtype), padded_batch(), num_beams=beams, **options)


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.5])
def test_beams_end_when_transformers_does(early_stopping, length_penalty):
    model = model_of()
    for ends in ([11, 12], list(range(10, 25))):
        assert_as_own_loop(
            model,
            padded_batch(),
            num_beams=4,
            num_return_sequences=3,
            eos_token_id=ends,
            early_stopping=early_stopping,
            length_penalty=length_penalty,
        )


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("model_type", "group"),
    [("t5", "seq2seq"), ("bart", "seq2seq"), ("qwen3_5_text", "causal"), ("smolvlm", "vision")],
)
def test_other_architectures_are_streamed(model_type, group, beams, caplog):
    model = fused(torchq.quantize_model(build(model_type, group)))
    with caplog.at_level(logging.INFO, "torchq"):
        assert_as_own_loop(model, inputs_for(model, [9, 5]), num_beams=beams)
    assert "from Python" not in caplog.text


@pytest.mark.parametrize("family", ["llama", "gemma3", "mixtral"])
def test_a_long_text_calls_the_model_only_for_its_prompt(family):
    model, inputs = model_of(family), padded_batch()
    assert_as_own_loop(model, inputs, max_new_tokens=230)
    with calls_of_forward() as calls:
        model.generate(**inputs, max_new_tokens=230)
    assert calls.call_count == 1


def test_a_table_of_positions_is_used_to_its_end_and_no_further():
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2, n_positions=130)
    config.eos_token_id = config.bos_token_id = None
    model = fused(torchq.quantize_model(hf.GPT2LMHeadModel(config).eval()))
    assert_as_own_loop(model, {"input_ids": text(1, 5)}, max_new_tokens=126)
    with pytest.raises(IndexError, match="out of range"):
        model.generate(text(1, 5), max_new_tokens=127)
    with calls_of_forward() as calls:
        model.generate(text(1, 5), max_new_tokens=20)
    assert calls.call_count == 1


def test_a_hook_on_the_model_sees_each_step(caplog):
    model, seen = model_of(), []
    model.register_forward_hook(lambda _, __, output: seen.append(output.logits[:, -1]))
    with caplog.at_level(logging.INFO, "torchq"):
        result = model.generate(text(2, 5), max_new_tokens=6, **RECORDED)
    assert torch.equal(torch.stack(seen), torch.stack(result.logits))
    assert "because it has a hook" in caplog.text


SAMPLERS = [
    {"top_k": 0},
    {"top_k": 5, "temperature": 2.5},
    {"top_k": 0, "top_p": 0.6},
    {"top_k": 0, "min_p": 0.2, "temperature": 0.7},
    {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.5, "typical_p": 0.8},
]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options", [*SAMPLERS, {"top_p": 0.0}, {"top_k": 5000, "min_p": 1.0}], ids=str
)
def test_sampling_keeps_the_tokens_that_transformers_does(options, dtype, isa):
    torchq._library.native.use_isa(isa)
    model, inputs = model_of(dtype=dtype, vocab_size=3001), padded_batch()
    options = options | RECORDED | {"do_sample": True, "max_new_tokens": 1}
    actual = model.generate(**inputs, **options).scores[0]
    with own_loop():
        expected = model.generate(**inputs, **options).scores[0]
    if dtype == torch.bfloat16:
        # Top-p cuts among equal scores, which torch sorts in no promised order.
        actual, expected = actual.sort().values, expected.sort().values
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("options", SAMPLERS, ids=str)
def test_draws_follow_the_distribution(options):
    model, draws = model_of(vocab_size=300, num_hidden_layers=1), 20000
    options = options | RECORDED | {"do_sample": True, "max_new_tokens": 1}
    prompt = text(1, 3)
    with own_loop():
        expected = model.generate(prompt, **options).scores[0][0].double().softmax(0) * draws
    tokens = model.generate(prompt, num_return_sequences=draws, **options).sequences[:, -1]
    counts = tokens.bincount(minlength=300).double()
    assert not counts[expected == 0].any()
    is_rare = expected < 10
    cells = [(x[~is_rare], x[is_rare].sum(0, keepdim=True)) for x in (counts, expected)]
    counts, expected = map(torch.cat, cells)
    chi_square = ((counts - expected) ** 2 / expected)[expected > 0]
    chance = torch.special.gammaincc(torch.tensor((len(chi_square) - 1) / 2), chi_square.sum() / 2)
    assert chance > 1e-4


def test_each_step_draws_anew_and_a_seed_repeats_them():
    def sample(seed, sequences=2):
        torch.manual_seed(seed)
        uniform = [lambda _, scores: torch.zeros_like(scores)]
        options = {
            "do_sample": True,
            "top_k": 0,
            "max_new_tokens": 600,
            "logits_processor": uniform,
        }
        return model.generate(prompt.expand(sequences, -1), **options)[:, 2:]

    model, prompt = model_of(num_hidden_layers=1), text(1, 2)
    first = sample(1)
    assert torch.equal(first, sample(1)) and torch.equal(first[:1], sample(1, 1))
    for a, b in ((first, sample(2)), (first[0], first[1]), (first[:, 1:], first[:, :-1])):
        assert (a == b).float().mean() < 3 / VOCABULARY
    assert len(first.unique()) == VOCABULARY


@pytest.mark.parametrize("spoiled", [torch.nan, torch.inf, -torch.inf])
def test_scores_that_are_no_distribution_are_an_error(spoiled):
    model, spoil = model_of(), [lambda _, scores: torch.full_like(scores, spoiled)]
    with pytest.raises(RuntimeError, match="no token can be drawn"):
        model.generate(text(1, 3), do_sample=True, top_p=0.9, min_p=0.1, logits_processor=spoil)
    assert_as_own_loop(
        model, {"input_ids": text(1, 3)}, logits_processor=spoil, output_scores=False
    )


class Spy:
    """Serves as a processor, a criterion and a streamer."""

    def __init__(self):
        self.seen = []

    def process(self, tokens, scores):
        self.seen.append((tokens.tolist(), scores.tolist()))
        return scores.roll(1, 1)

    def stop(self, tokens, scores, **_):
        self.seen.append((tokens.tolist(), len(scores)))
        return tokens.sum(1) % 11 == 0

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")

    def options(self):
        return {
            "logits_processor": [self.process],
            "stopping_criteria": [self.stop],
            "streamer": self,
        }


def test_a_users_own_code_is_called_as_before():
    model, inputs, ours, theirs = model_of(), padded_batch(), Spy(), Spy()
    model.generate(**inputs, max_new_tokens=30, **RECORDED, **ours.options())
    with own_loop():
        model.generate(**inputs, max_new_tokens=30, **RECORDED, **theirs.options())
    assert ours.seen == theirs.seen and len(ours.seen) > 9


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("change", ["weight", "attribute", "hook"])
def test_a_change_to_the_model_counts_from_the_next_token(change, beams):
    def negate(_, __, output):
        output.logits.neg_()

    def generate(model):
        def process(tokens, scores):
            if tokens.shape[1] == 8 and change == "weight":
                model.model.norm.weight.neg_()
            elif tokens.shape[1] == 8 and change == "attribute":
                model.model.layers[0].self_attn.scaling *= 9
            elif tokens.shape[1] == 8:
                model.register_forward_hook(negate)
            return scores

        options = {"max_new_tokens": 12, "num_beams": beams, "logits_processor": [process]}
        return torch.stack(model.generate(prompt, **options, **RECORDED).logits)

    model, prompt = model_of(), text(1, 4)
    with own_loop():
        expected = generate(copy.deepcopy(model))
    assert torch.equal(generate(model), expected)


def test_embeddings_can_stand_for_the_prompt():
    model = model_of()
    inputs = {"inputs_embeds": model.get_input_embeddings()(text(2, 5))}
    for beams in (1, 2):
        assert_as_own_loop(model, inputs, num_beams=beams)


def test_calls_with_a_static_cache_leave_later_ones_fused():
    model, prompt = model_of(), text(1, 9)
    model.generate(prompt, max_new_tokens=60, cache_implementation="static")
    with served():
        model.generate(prompt, max_new_tokens=5, num_beams=2)


def test_a_processor_that_returns_another_shape_is_an_error():
    with pytest.raises(ValueError, match="expected scores of shape"):
        model_of().generate(text(1, 3), logits_processor=[lambda _, scores: scores[:, :5]])


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("drafts", [0, 5])
def test_a_cache_that_ends_early_can_be_continued(model_type, drafts):
    model, prompt = fused(torchq.quantize_model(build(model_type))), text(1, 4).repeat(1, 3)
    options = RECORDED | {"eos_token_id": None, "prompt_lookup_num_tokens": drafts}
    whole = model.generate(prompt, max_new_tokens=40, **options)
    stop = [lambda tokens, *_: torch.tensor([tokens.shape[1] == 29])]
    start = model.generate(prompt, max_new_tokens=40, stopping_criteria=stop, **options)
    assert cache_of(start).get_seq_length() == 28
    rest = model.generate(start.sequences, max_length=52, **using(cache_of(start)), **options)
    assert torch.equal(torch.stack(start.logits + rest.logits), torch.stack(whole.logits))


def test_an_interruption_is_noticed_and_leaves_the_model_usable():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, prompt = model_of(max_position_embeddings=10**6), text(1, 3)
    expected = model.generate(prompt, max_new_tokens=5)
    earlier = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            model.generate(prompt, max_new_tokens=10**5)
    finally:
        signal.signal(signal.SIGALRM, earlier)
    assert torch.equal(model.generate(prompt, max_new_tokens=5), expected)


def test_a_copy_and_a_pickle_use_the_native_loop():
    model = model_of()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torchq.fuse(model)):
        twin.generate(text(1, 4), max_new_tokens=9)
        with served(), calls_of_forward() as calls:
            twin.generate(text(1, 4), max_new_tokens=9)
        assert calls.call_count == 1


@pytest.mark.parametrize(("rows", "length"), [(5, 4), (11, 13), (24, 13), (32, 11)])
def test_a_large_batch_is_streamed_after_a_trace_of_few_tokens(rows, length):
    model, inputs, traced = model_of(), {"input_ids": text(rows, length)}, []
    own = FusedForward.plan

    def plan(self, kwargs, tokens, **options):
        traced.append(tokens.shape[1])
        return own(self, kwargs, tokens, **options)

    options = {"min_new_tokens": 30, "max_new_tokens": 30}
    with mock.patch.object(FusedForward, "plan", plan):
        model.generate(**inputs, **options)
    assert max(traced) < 20
    with calls_of_forward() as calls:
        model.generate(**inputs, **options)
    assert sum(call.args[0].module is model for call in calls.call_args_list) == 1
    assert_as_own_loop(model, inputs, **options)
