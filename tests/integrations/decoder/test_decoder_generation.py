"""A fused model generates as before, and its cache is still a transformers cache."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from tiny_decoders import (
    CLOSE,
    EXACT,
    FAMILIES,
    IN_PARTS,
    VOCABULARY,
    cache_of,
    error,
    floating,
    fused,
    hf,
    pair,
    served,
    text,
    using,
)

import torchq
from torchq._runtime import capturing


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def generate(model, tokens, **options):
    torch.manual_seed(1)
    return model.generate(tokens, **{"max_new_tokens": 12} | options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_left_padded_batch_gives_the_same_tokens(family):
    model, ordinary = pair(family)
    tokens, mask = text(3, 18), torch.ones(3, 18, dtype=torch.long)
    mask[0, :11] = mask[2, :1] = 0
    for options in (
        {},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 10, "num_beams": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"use_cache": False},
        {"prefill_chunk_size": 7},
    ):
        expected = generate(ordinary, tokens, attention_mask=mask, **options)
        with served():
            actual = generate(model, tokens, attention_mask=mask, **options)
        assert torch.equal(actual, expected), options


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
def test_assisted_generation_crops_both_caches(family):
    (model, ordinary), (assistant, _) = pair(family), pair(family)
    assistant.generation_config.assistant_confidence_threshold = 0
    tokens = text(1, 9).repeat(1, 2)
    expected = generate(ordinary, tokens, max_new_tokens=60)
    for options in ({"assistant_model": assistant}, {"prompt_lookup_num_tokens": 4}):
        with served():
            assert torch.equal(generate(model, tokens, max_new_tokens=60, **options), expected)


def test_an_early_exit_drafts_with_fewer_blocks_and_a_reused_cache_keeps_them_all():
    model, ordinary = pair(num_hidden_layers=4)
    tokens = text(1, 12)

    def continued(model):
        return generate(
            model, tokens, **using(cache_of(model(tokens[:, :8]))), assistant_early_exit=1
        )

    with served():
        actual = continued(model)
    assert torch.equal(actual, continued(ordinary))


def test_stop_strings_and_their_tokenizer_leave_it_fused():
    import tokenizers

    letters = {chr(ord("A") + i): i for i in range(VOCABULARY)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    characters.decoder = tokenizers.decoders.Fuse()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=characters)
    (model, ordinary), tokens = pair(), text(1, 5)
    stop = tokenizer.decode(generate(ordinary, tokens)[0, 9:11])
    expected = generate(ordinary, tokens, tokenizer=tokenizer, stop_strings=stop)
    with served() as graphs:
        for _ in range(2):
            actual = generate(model, tokens, tokenizer=tokenizer, stop_strings=stop)
            assert torch.equal(actual, expected)
    assert expected.shape[1] <= 11 and len(set(graphs)) <= 2


def test_a_pipeline_streams_text():
    import tokenizers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)})
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words)
    model, ordinary = pair()

    def continued(model):
        streamer = hf.TextIteratorStreamer(tokenizer)
        pipeline = hf.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        result = pipeline("w5 w9 w30", max_new_tokens=9, do_sample=False, streamer=streamer)
        return result[0]["generated_text"], "".join(streamer)

    with served():
        actual = continued(model)
    assert actual == continued(ordinary) and len(actual[1].split()) == 12


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_copies_of_a_prompts_cache_go_their_own_ways(family):
    model, ordinary = pair(family)
    prompt = text(1, 30)
    cache = cache_of(model(prompt))
    for duplicate in (
        copy.deepcopy,
        lambda cache: pickle.loads(pickle.dumps(cache)),
        copy.deepcopy,
    ):
        tokens = torch.cat([prompt, text(1, 3)], dim=1)
        with served():
            actual = generate(model, tokens, **using(duplicate(cache)))
        assert torch.equal(actual, generate(ordinary, tokens))
    assert b"torchq" not in pickle.dumps(cache_of(model(prompt)))


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_passes_between_fused_and_ordinary_calls(family, with_config):
    model, ordinary = pair(family)
    tokens = text(2, 160)
    cache = hf.DynamicCache(config=model.config if with_config else None)
    pieces = tokens.split([5, 80, 1, 1, 70, 1, 1, 1], dim=1)
    turns = zip([model, ordinary] * 4, pieces, strict=True)
    logits = torch.cat([each(piece, **using(cache)).logits for each, piece in turns], dim=1)
    assert error(logits, ordinary(tokens).logits) < CLOSE


@pytest.mark.parametrize(("kind", "tolerance"), [(None, CLOSE), ("int8", 0.05)])
@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_a_cache_reads_as_tensors_and_takes_writes(family, kind, tolerance):
    model, ordinary = pair(family, cache=kind)
    tokens, more = text(2, 150), text(2, 1)
    actual, expected = cache_of(model(tokens)), cache_of(ordinary(tokens))
    for mine, theirs in zip(actual.layers, expected.layers, strict=True):
        assert mine.get_mask_sizes(3) == theirs.get_mask_sizes(3)
        assert error(mine.keys, theirs.keys) < tolerance
        assert error(mine.values, theirs.values) < tolerance
        mine.values.neg_()
        theirs.values.neg_()
    with served():
        logits = model(more, **using(actual)).logits
    assert error(logits, ordinary(more, **using(expected)).logits) < tolerance


@pytest.mark.parametrize(
    ("change", "sequences"),
    [
        (lambda cache: cache.crop(-70), 3),
        (lambda cache: cache.crop(-100), 3),
        (lambda cache: cache.crop(0), 3),
        (lambda cache: cache.reset(), 1),
        (lambda cache: cache.batch_repeat_interleave(2), 6),
        (lambda cache: cache.batch_select_indices(torch.tensor([2, 0])), 2),
        (lambda cache: cache.reorder_cache(torch.tensor([1, 1, 0])), 3),
    ],
)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_each_change_to_a_cache_means_what_it_did(family, change, sequences):
    tokens, more, logits = text(3, 100), text(sequences, 2), []
    for model in pair(family):
        cache = hf.DynamicCache(config=model.config)
        cache.activate_past_recording()
        model(tokens, **using(cache))
        change(cache)
        logits.append(model(more, **using(cache)).logits)
    assert error(*logits) < CLOSE


def test_a_window_that_was_not_recorded_refuses_a_crop_as_before():
    cache = cache_of(pair("mistral")[0](text(1, 30)))
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)


def test_a_cache_for_other_sequences_or_another_model_is_an_error():
    model, other = pair()[0], pair("qwen3")[0]
    cache = cache_of(model(text(2, 4)))
    for each, sequences in ((model, 3), (other, 2)):
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            each(text(sequences, 1), **using(cache))
    assert cache.get_seq_length() == 4


def test_a_cache_grows_by_pages_and_a_window_bounds_it():
    model, _ = pair("gemma3")
    cache = cache_of(model(text(1, 1000)))
    sliding, full = (layer.pages for layer in cache.layers)
    page = full.nbytes // 16
    for token in text(300, 1):
        model(token[None], **using(cache))
        assert sliding.nbytes <= 2 * page
    assert cache.layers[1].pages is full and full.nbytes == 21 * page


@pytest.mark.parametrize("make", [lambda: None, hf.DynamicCache], ids=["its own", "no config"])
def test_the_caches_take_two_bytes_and_one_byte_a_number(make):
    for kind, size in ((None, 2), ("int8", 1)):
        cache = cache_of(pair("qwen3", cache=kind)[0](text(1, 5), **using(make())))
        assert size < cache.layers[0].pages.nbytes / (2 * 64 * 64) < size + 0.07


def test_fusing_again_changes_the_kind_of_cache():
    model, tokens = pair()[0], text(1, 5)
    assert cache_of(model(tokens)).layers[0].pages.format[3:] == (2, 2)
    assert cache_of(fused(model, cache="int8")(tokens)).layers[0].pages.format[3:] == (1, 1)


def test_several_threads_read_one_cache_at_once():
    model, ordinary = pair()
    tokens, barrier = text(1, 70), threading.Barrier(4)
    expected, paged = cache_of(ordinary(tokens)).layers[0].keys, cache_of(model(tokens)).layers[0]

    def read(layer):
        barrier.wait()
        return layer.keys

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(60):
                for keys in pool.map(read, [copy.copy(paged)] * 4):
                    assert error(keys, expected) < CLOSE
    finally:
        sys.setswitchinterval(interval)
    assert paged.pages.nbytes


@pytest.mark.parametrize(("family", "kept"), [("llama", 37), ("gemma3", 57)])
def test_a_long_prompt_is_traced_by_its_start(family, kept):
    model, ordinary = pair(family)
    tokens = text(2, 500)
    with served(), mock.patch.object(capturing, "capture", wraps=capturing.capture) as capture:
        actual = generate(model, tokens, max_new_tokens=2)
    assert torch.equal(actual, generate(ordinary, tokens, max_new_tokens=2))
    assert [call.args[2]["input_ids"].shape[1] for call in capture.call_args_list] == [kept, 2]


def test_several_threads_generate_at_once():
    model, ordinary = pair("gemma3")
    prompts = [text(1 + i % 2, 3 + 9 * i) for i in range(8)]
    expected = [generate(ordinary, prompt) for prompt in prompts]
    # A copy has built nothing yet, so the threads also race to do that.
    model = copy.deepcopy(model)
    with served(), ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda prompt: generate(model, prompt), prompts))
    assert all(map(torch.equal, actual, expected))


def test_gemma_3_with_a_vision_tower_decodes_by_one_graph():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = hf.Gemma3Config(
        text_config=floating("gemma3").config,
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY,
    )
    ordinary = torchq.quantize_model(hf.Gemma3ForConditionalGeneration(config).eval(), EXACT)
    model = fused(copy.deepcopy(ordinary))
    tokens, mask = text(2, 15), torch.ones(2, 15, dtype=torch.long)
    mask[0, :6] = 0
    for options in ({}, {"attention_mask": mask}):
        with served():
            actual = generate(model, tokens, **options)
        assert torch.equal(actual, generate(ordinary, tokens, **options))

    tokens[:, 3:7] = VOCABULARY
    image = {"pixel_values": torch.randn(2, 3, 8, 8), "token_type_ids": tokens // VOCABULARY}
    # Its masks come from torch.vmap, so its tower and its language model have a graph each.
    with served(IN_PARTS):
        cache = cache_of(model(tokens, **image))
    more = text(2, 1)
    with served() as graphs:
        actual = model(more, **using(cache)).logits
    assert len(graphs[0].programs) == 1
    expected = ordinary(more, **using(cache_of(ordinary(tokens, **image)))).logits
    assert error(actual, expected) < CLOSE
