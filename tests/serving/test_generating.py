"""`torchq serve` with a language model, through OpenAI's own client."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import peft
import pytest
import torch
from servers import CALL, HALF, save_chat_model, serving
from transformers import GenerationConfig

from torchq._serving.settings import ChatSettings
from torchq._serving.stop_strings import StopFilter
from torchq.transformers import TorchQConfig, fuse_decoder, load

pytestmark = pytest.mark.xdist_group("serving")
MOST_REQUESTS = 12


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("served")
    name, tokenizer = str(folder / "model"), save_chat_model(folder / "model")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(load(name), lora).save_pretrained(folder / "lora")
    plain, adapted = (load(name, quantization_config=TorchQConfig()) for _ in range(2))
    adapted = peft.PeftModel.from_pretrained(adapted, folder / "lora").get_base_model()
    models = {name: fuse_decoder(plain), "lora": fuse_decoder(adapted)}
    options = "--adapter", f"lora={folder / 'lora'}", "--max-requests", MOST_REQUESTS
    with serving(name, *options) as client:
        yield SimpleNamespace(client=client, name=name, tokenizer=tokenizer, models=models)


def messages(text):
    return [{"role": "user", "content": text}]


def expected(server, text, count=16, model=None, seed=None, **options):
    prompt = server.tokenizer.apply_chat_template(
        messages(text), add_generation_prompt=True, return_tensors="pt"
    )
    torch.manual_seed(seed or 0)
    found = server.models[model or server.name].generate(**prompt, max_new_tokens=count, **options)
    return server.tokenizer.decode(found[0, prompt["input_ids"].shape[1] :])


def ask(server, text="hello", **options):
    options = {"model": server.name, "messages": messages(text), "max_tokens": 16} | options
    return server.client.chat.completions.create(**options)


def answer(server, text="hello", stream=False, **options):
    """Returns the text, and why it ended."""
    if not stream:
        (choice,) = ask(server, text, **options).choices
        return choice.message.content, choice.finish_reason
    choices = [chunk.choices[0] for chunk in ask(server, text, stream=True, **options)]
    return "".join(each.delta.content or "" for each in choices), choices[-1].finish_reason


def connect(server):
    return http.client.HTTPConnection("127.0.0.1", server.client.base_url.port, timeout=60)


def post(server, body, path="/v1/chat/completions", **headers):
    connection = connect(server)
    connection.request("POST", path, body, {"Content-Type": "application/json"} | headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_and_a_completion_have_the_text_of_generate(server, stream):
    wanted = expected(server, "hello")
    text, reason = answer(server, stream=stream)
    assert (text.strip(), reason) == (wanted.strip(), "length")
    options = {"model": server.name, "prompt": "user: hello\nassistant:", "max_tokens": 16}
    found = server.client.completions.create(**options, stream=stream)
    assert "".join(each.choices[0].text for each in (found if stream else [found])) == wanted


def test_a_stream_ends_with_its_usage_and_a_last_event(server):
    body = {"messages": messages("hi"), "max_tokens": 3, "stream": True}
    _, events = post(server, json.dumps(body | {"stream_options": {"include_usage": True}}))
    *_, usage, last = events.strip().split("\n\n")
    assert last == "data: [DONE]" and '"completion_tokens":3' in usage


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_before_a_stop_string(server, stream):
    whole = expected(server, "hello", 40).strip()
    stop = whole[20:27]
    text, reason = answer(server, stream=stream, max_tokens=40, stop=["never!", stop])
    assert (text.strip(), reason) == (whole[: whole.index(stop)].strip(), "stop")
    assert answer(server, stream=stream, max_tokens=40, stop=whole[-2:] + "!")[0].strip() == whole


@pytest.mark.parametrize("size", [1, 2, 3, 20])
@pytest.mark.parametrize(("stops", "kept"), [(["aab"], 2), (["abac", "c"], 5), (["bacx"], 9)])
def test_a_filter_finds_a_stop_string_however_the_text_is_cut(stops, kept, size):
    text, found, passing = "baaababac", "", StopFilter(stops)
    for start in range(0, len(text), size):
        found += "" if passing.has_stopped else passing.feed(text[start : start + size])
    assert found + passing.flush() == text[:kept]


def test_each_user_gets_the_same_text_whoever_else_is_served(server):
    cases = [
        (f"{'the same start ' * 9}{i}", "lora" if i % 3 else server.name, i) for i in range(1, 11)
    ]
    wanted = [
        expected(server, text, 60, model, seed, do_sample=True, temperature=1.3, top_k=0).strip()
        for text, model, seed in cases
    ]

    def served(case):
        text, model, seed = case
        options = {"model": model, "seed": seed, "temperature": 1.3, "max_tokens": 60}
        return answer(server, text, stream=seed % 2 == 0, **options)[0].strip()

    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(served, cases)) == wanted
    assert len(set(wanted)) == len(cases)


def test_a_request_chooses_an_adapter_by_its_name(server):
    assert [each.id for each in server.client.models.list()] == [server.name, "lora"]
    adapted = answer(server, model="lora")[0].strip()
    assert adapted == expected(server, "hello", model="lora").strip() != answer(server)[0].strip()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_is_parsed(server, stream):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    bias = {server.tokenizer.convert_tokens_to_ids(CALL): 100}
    found = ask(server, tools=tools, logit_bias=bias, max_tokens=1, stream=stream)
    choices = [chunk.choices[0] for chunk in (found if stream else [found])]
    parts = [each.delta if stream else each.message for each in choices]
    (call,) = [call.function for part in parts for call in part.tool_calls or []]
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert choices[-1].finish_reason == "tool_calls"


@pytest.mark.parametrize("stream", [False, True])
def test_half_a_call_is_cut_short_and_no_call_is_made_without_tools(server, stream):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    half, whole = ({server.tokenizer.convert_tokens_to_ids(each): 100} for each in (HALF, CALL))
    options = {"stream": stream, "tools": tools, "max_tokens": 1}
    assert answer(server, **options, logit_bias=half) == ("", "length")
    assert answer(server, **options, logit_bias=whole, tool_choice="none") == (CALL, "length")


def test_all_of_a_message_reaches_the_template(server):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ""}}
    said = {"role": "assistant", "content": "wait", "name": "Ann", "tool_calls": [call]}
    chat = [said | {"refusal": None, "annotations": []}, *messages("go on")]
    wanted = server.tokenizer.apply_chat_template(chat)["input_ids"]
    assert ask(server, messages=chat).usage.prompt_tokens == len(wanted)


def test_a_temperature_leaves_every_token_possible(server):
    options = {"model": server.name, "prompt": ["a"], "temperature": 100, "max_tokens": 1}
    create = server.client.completions.create
    assert len({create(**options, seed=seed).choices[0].text for seed in range(150)}) > 50


def test_penalties_subtract_for_the_tokens_of_the_answer_alone():
    body = {
        "messages": messages("a"),
        "frequency_penalty": 0.5,
        "presence_penalty": 2,
        "logit_bias": {"3": 7},
    }
    (penalize,) = ChatSettings.of(body).arguments(GenerationConfig(), 4)["logits_processor"]
    for length in range(1, 5):
        scores = penalize(torch.tensor([[0, 1, 1, 2][:length]]), torch.zeros(1, 4))
    assert scores.tolist() == [[0, -3, -2.5, 7]]


def test_an_answer_that_fills_the_context_is_said_to_be_cut_short(server):
    found = ask(server, max_tokens=10**6)
    assert (found.usage.total_tokens, found.choices[0].finish_reason) == (512, "length")


def part(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"messages": messages("a b " * 400)}, "tokens, but the model's context holds 512"),
        ({"messages": messages("a" * 10**6)}, "characters, which is more than 512 tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "no role"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "contents": "a"}]}, "messages.0.contents"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        (part(text="no type"), "malformed.*type"),
        ({"messages": messages(7)}, "messages.0.content"),
        (part(type="image_url", image_url={"url": "a.png"}), "no message part of the type"),
        (part(type="video_url", video_url={"url": "a.mp4"}), "no message part of the type"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"n": 2}, "'n'"),
        ({"logprobs": True}, "logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logit_bias": {10**6: 1}}, "no token 1000000"),
        ({"extra_body": {"generation_config": '{"custom_generate": "a/b"}'}}, "custom_generate"),
        ({"extra_body": {"chat_template_kwargs": {"images": "a.png"}}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, change, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(server, stream=stream, **change)


def test_what_no_client_would_send_is_refused_too(server):
    assert post(server, "{")[0] == 400
    assert post(server, r'{"messages": [{"role": "user", "content": "\ud800"}]}')[0] == 400
    assert "the prompt is empty" in post(server, '{"prompt": ""}', "/v1/completions")[1]
    assert post(server, '{"prompt": "a", "temperature": NaN}', "/v1/completions")[0] == 400
    assert post(server, '{"input": "a"}', "/v1/embeddings")[0] == 400
    assert post(server, '{"prompt": "a"}', "/v1/completions", Host="example.com")[0] == 400


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_that_is_too_large_is_refused(server, is_chunked):
    pieces = [b" " * 2**20] * 26
    assert post(server, iter(pieces) if is_chunked else b"".join(pieces))[0] == 413


def test_a_request_cannot_load_or_unload_a_model(server):
    with pytest.raises(openai.NotFoundError, match="no model 'another'"):
        ask(server, model="another")
    for path in ("/load_model", "/reset"):
        assert post(server, json.dumps({"model": server.name}), path)[0] == 404


def eventually(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def test_a_full_queue_refuses_until_clients_go_away(server):
    def status():
        return post(server, '{"prompt": "a", "max_tokens": 1}', "/v1/completions")[0]

    with ExitStack() as unfinished:
        for _ in range(MOST_REQUESTS):
            unfinished.callback((connection := connect(server)).close)
            connection.request("POST", "/v1/completions", "{", {"Content-Length": "9"})
        eventually(lambda: status() == 429)
    eventually(lambda: status() == 200)
