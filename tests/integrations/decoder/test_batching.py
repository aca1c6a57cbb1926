"""Requests that share a fused model's steps get the texts that each would get alone."""

import gc
import random
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from tiny_decoders import floating, fused, hf

import torchq
from benchmarks.models.tiny_configs import build, inputs_for
from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.batching import session as sessions
from torchq._integrations.transformers.fusing.batching.session import Request, Session
from torchq._integrations.transformers.fusing.paged_layers import PagedLayer

FAMILIES = ["llama", "mistral", "gemma3", "gpt_oss"]
OTHERS = ["gpt2", "bloom", "gemma2", "deepseek_v3", "lfm2", "qwen3_5_text", "granitemoehybrid"]
SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 20}


def model_of(name="llama", recipe="int8", dtype=torch.float32):
    model = floating(name) if name in FAMILIES else build(name, "causal")
    model.generation_config.eos_token_id = None
    return fused(torchq.quantize_model(model.to(dtype), recipe))


def prompt(length):
    return torch.randint(3, 50, (length,)).tolist()


def request(model, tokens, count=8, seed=0, **options):
    arguments = {"input_ids": torch.tensor([tokens], dtype=torch.long), "max_new_tokens": count}
    return Request(model, arguments | SAMPLING | options, seed)


def alone(each):
    torch.manual_seed(each.seed)
    given = each.arguments["input_ids"]
    mask = {"attention_mask": torch.ones_like(given)}
    found = each.model.generate(
        **mask | each.arguments, output_scores=True, return_dict_in_generate=True
    )
    return found.sequences[0, -len(found.scores) :].tolist(), torch.cat(found.scores)


def serve(session, requests, steps_between=0):
    """Returns each request's tokens, or its error."""
    results, waiting = {each: [] for each in requests}, list(requests)
    while waiting or session.is_busy:
        if waiting:
            session.add(waiting.pop(0))
        for _ in range(steps_between if waiting else 1):
            for update in session.step():
                results[update.request] = update.error or results[update.request] + update.tokens
    return list(results.values())


@pytest.fixture
def tokens_read():
    """Lists the size of each chunk of a prompt."""
    sizes, real = [], internals.prefill

    def counted(model, tokens, config, arguments):
        sizes.append(tokens.shape[1] - arguments[internals.cache_argument(model)].get_seq_length())
        return real(model, tokens, config, arguments)

    with mock.patch.object(internals, "prefill", counted):
        yield sizes


@pytest.mark.parametrize(
    "options",
    [
        *({"name": name} for name in FAMILIES + OTHERS),
        {"recipe": "rot4"},
        {"recipe": "int4", "dtype": torch.bfloat16},
        {"name": "lfm2", "dtype": torch.bfloat16},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_requests_that_come_and_go_have_the_bits_that_they_have_alone(options):
    model, shared = model_of(**options), prompt(70)
    starts = [prompt(3), shared + prompt(9), prompt(41), shared + prompt(30), shared + prompt(1)]
    requests = [request(model, each, 30 - 4 * i, seed=i) for i, each in enumerate(starts)]
    expected, scores = [alone(each) for each in requests], [[] for _ in requests]
    for each, own in zip(requests, scores, strict=True):
        each.watch_scores = own.append
    session = Session(chunk_tokens=32)
    assert serve(session, requests, 2) == [tokens for tokens, _ in expected]
    assert all(torch.equal(torch.stack(a), b) for a, (_, b) in zip(scores, expected, strict=True))


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_step_reads_the_weights_once_for_all(name):
    model, session = model_of(name), Session()
    session.traits(model)
    for length in (5, 9, 30):
        session.add(request(model, prompt(length), 50))
    for _ in range(5):
        session.step()
    streams = [each.decoding._planned.stream for each in session._running.values()]
    assert all(streams[0].can_join(other) for other in streams[1:])


def test_a_layer_that_rounds_only_many_rows_changes_no_ones_text():
    recipe = replace(torchq.Recipe.of("int8"), cpu_activations=torchq.Activations(min_rows=3))
    model, shared = model_of(recipe=recipe), prompt(40)
    starts = [shared + prompt(i) for i in range(5)]
    expected = [serve(Session(), [request(model, each, 30)])[0] for each in starts]
    assert serve(Session(), [request(model, each, 30) for each in starts]) == expected


@pytest.mark.parametrize(("model_type", "group"), [("t5", "seq2seq"), ("llava", "vision")])
@torch.no_grad()
def test_a_prompt_of_more_than_tokens_is_read_whole_and_never_shared(model_type, group):
    model = fused(torchq.quantize_model(build(model_type, group)))
    given = [dict(inputs_for(model, [9])) for _ in range(3)]
    if group == "vision":
        given[1] = given[0] | {"pixel_values": -given[0]["pixel_values"]}
    requests = [Request(model, each | SAMPLING | {"max_new_tokens": 9}, 1) for each in given]
    assert serve(Session(chunk_tokens=4), requests) == [alone(each)[0] for each in requests]


@pytest.mark.parametrize("name", ["llama", "mistral", "lfm2"])
def test_a_system_prompt_and_earlier_turns_are_not_read_again(name, tokens_read):
    model, session, system = model_of(name), Session(), prompt(100)
    for _ in range(3):
        tokens_read.clear()
        (answer,) = serve(session, [request(model, turn := system + prompt(20))])
    assert 18 <= sum(tokens_read) <= 20
    tokens_read.clear()
    (later,) = serve(session, [again := request(model, turn + answer + prompt(6))])
    assert tokens_read == [7] and later == alone(again)[0]


def test_a_change_to_the_model_makes_it_read_a_prompt_again():
    model, session, tokens = model_of(), Session(), prompt(50)
    before = serve(session, [request(model, tokens, 20)])
    model.model.layers[0].input_layernorm.weight.detach().neg_()
    again = request(model, tokens, 20)
    assert serve(session, [again]) == [alone(again)[0]] != before


def test_answers_go_on_between_the_chunks_of_a_long_prompt():
    model, session = model_of(), Session(chunk_tokens=16)
    session.add(first := request(model, prompt(5), 100))
    session.step()
    session.add(request(model, prompt(160)))
    assert [[u.request for u in session.step()] for _ in range(9)] == [[first]] * 9


def pages_in_use():
    gc.collect()
    return sum(each.pages.nbytes for each in gc.get_objects() if type(each) is PagedLayer)


def test_requests_wait_for_room_and_the_cache_keeps_its_bound():
    model = model_of()
    size = Session().traits(model).bytes_for(256)
    session, requests = Session(size), [request(model, prompt(100), 20, i) for i in range(6)]
    session.traits(model)
    others, most, texts = pages_in_use(), 0, {each: [] for each in requests}
    for each in requests:
        session.add(each)
    while session.is_busy:
        for update in (updates := session.step()):
            texts[update.request] += update.tokens
        most = max(most, len(updates))
        if any(update.has_ended for update in updates):
            assert pages_in_use() - others <= size
    assert most == 2 and all(texts[each] == alone(each)[0] for each in requests)
    too_long, cut = serve(session, [request(model, prompt(256)), request(model, prompt(250), 99)])
    assert "256 tokens, but the cache holds 256" in str(too_long) and len(cut) == 6


def test_a_cancelled_request_frees_its_cache_at_once():
    model, session = model_of(), Session(reuses_prefixes=False)
    session.add(gone := request(model, prompt(9), 500))
    session.add(waiting := request(model, prompt(9), 500))
    session.cancel(waiting)
    session.step(), session.step()
    cache = weakref.ref(session._running[gone].decoding.cache)
    session.cancel(gone)
    assert cache() is None and not session.is_busy


def test_a_bad_request_harms_no_other():
    def failing(tokens, scores):
        return scores if tokens.shape[1] < 12 else 1 / 0

    model = model_of()
    good = [request(model, prompt(7), 20, seed) for seed in range(2)]
    bad = [
        request(model, []),
        request(model, [5, 10**6]),
        request(model, prompt(7), temperature=-1.0),
        request(model, prompt(7), logits_processor=[failing]),
    ]
    first, *errors, last = serve(Session(), [good[0], *bad, good[1]])
    assert [first, last] == [alone(each)[0] for each in good]
    causes = "empty", "out of range", "temperature", "division"
    assert all(cause in str(error) for cause, error in zip(causes, errors, strict=True))


def greedy(model, tokens, count):
    return alone(request(model, tokens, count, do_sample=False, temperature=None, top_k=None))


def test_generate_batch_runs_on_the_session_and_gives_the_texts_of_generate():
    model, prompts = model_of(), [prompt(n) for n in (4, 300, 17, 60)]
    config = hf.ContinuousBatchingConfig(return_logprobs=True, max_batch_tokens=64)
    with mock.patch.object(sessions, "Decoding", wraps=sessions.Decoding) as started:
        found = model.generate_batch(prompts, continuous_batching_config=config, max_new_tokens=12)
    assert started.call_count == 4
    by_prompt = {tuple(each.prompt_ids): each for each in found.values()}
    for tokens in prompts:
        expected, scores = greedy(model, tokens, 12)
        assert by_prompt[tuple(tokens)].generated_tokens == expected
        chances = scores.log_softmax(1)[range(12), expected]
        assert by_prompt[tuple(tokens)].logprobs == pytest.approx(chances.tolist())


def test_generate_batch_ends_at_an_end_token_and_draws_several_texts_by_a_seed():
    model, tokens = model_of(), prompt(9)
    expected = greedy(model, tokens, 12)[0]
    ending = hf.GenerationConfig(max_new_tokens=12, eos_token_id=expected[5])
    (found,) = model.generate_batch([tokens], ending).values()
    assert found.generated_tokens == expected[: expected.index(expected[5]) + 1]
    several = hf.GenerationConfig(max_new_tokens=12, num_return_sequences=3, **SAMPLING)
    runs = [
        model.generate_batch([tokens], several, hf.ContinuousBatchingConfig(seed=seed)).values()
        for seed in (1, 1, 2)
    ]
    first, again, other = ([tuple(each.generated_tokens) for each in run] for run in runs)
    assert first == again != other and len(set(first)) == 3


def test_generate_reaches_the_manager_and_a_models_stop_strings_are_no_obstacle():
    model, tokens = model_of(), prompt(9)
    expected = greedy(model, tokens, 5)[0]
    model.generation_config.stop_strings = ["a"]
    found = model.generate(torch.tensor([tokens]), max_new_tokens=5, cache_implementation="paged")
    assert found.flatten().tolist() == tokens + expected


def test_the_manager_streams_cancels_pauses_and_reports_a_bad_request():
    model, tokens = model_of(), prompt(9)
    expected = greedy(model, tokens, 10)[0]
    with model.continuous_batching_context_manager() as manager:
        with manager.pause():
            manager.add_request(tokens, "cancelled", max_new_tokens=1000)
            manager.add_request([10**6], "bad", max_new_tokens=5)
            manager.add_request(tokens, "streamed", max_new_tokens=10, streaming=True)
            manager.cancel_request("cancelled")
        outputs = [manager.get_result(timeout=60) for _ in range(11)]
    assert manager.get_result(timeout=0) is None and "out of range" in outputs.pop(0).error
    assert [each.generated_tokens for each in outputs] == [expected[:n] for n in range(1, 11)]
    assert [each.is_finished() for each in outputs] == [False] * 9 + [True]


def test_a_hard_stop_fails_the_requests_that_are_left():
    manager = model_of().init_continuous_batching()
    manager.start()
    with manager.pause():
        manager.add_request(prompt(9), max_new_tokens=2000)
        manager.background_thread_status.request_stop(2, 0)
    manager.stop(hard_stop=True)
    assert "stopped before" in manager.get_result(timeout=0).error


def test_many_mixed_requests_are_neither_lost_nor_wrong():
    model, choices = model_of(), random.Random(0)
    starts = [prompt(choices.randint(2, 90)) for _ in range(6)]
    kinds = [(start + prompt(n), n + 1) for start in starts for n in (0, 3, 40)]
    expected = [alone(request(model, *kind))[0] for kind in kinds]
    session, texts, ended = Session(Session().traits(model).bytes_for(900), 24), {}, set()
    while len(texts) < 300 or session.is_busy:
        if len(texts) < 300 and choices.random() < 0.3:
            kind = choices.randrange(len(kinds))
            session.add(new := request(model, *kinds[kind]))
            texts[new] = list(expected[kind])
        if choices.random() < 0.03 and (open_ones := [x for x in texts if x not in ended]):
            session.cancel(gone := choices.choice(open_ones))
            ended.add(gone)
        for each, tokens, has_ended, error in session.step():
            assert not error and each not in ended and texts[each][: len(tokens)] == tokens
            del texts[each][: len(tokens)]
            assert has_ended == (not texts[each])
            ended |= {each} if has_ended else set()
    assert len(ended) == 300


def test_a_model_that_is_not_fused_keeps_the_manager_of_transformers():
    model = torchq.quantize_model(floating())
    assert type(model.init_continuous_batching()) is hf.ContinuousBatchingManager
