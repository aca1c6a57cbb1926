"""The sample that the command line takes of a text or JSON Lines file."""

import json
import re
import tracemalloc

import pytest
import transformers as hf
from tokenizers import Tokenizer, models

from torchq._cli import calibration_files

pytestmark = pytest.mark.xdist_group("transformers")

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
CHAT = [{"role": "user", "content": "Thé?"}, {"role": "assistant", "content": "Oui."}]


@pytest.fixture
def sample(tmp_path):
    def sample(content, name="data.jsonl", template=TEMPLATE):
        backend = Tokenizer(models.WordLevel({"?": 0}, "?"))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return calibration_files.sample_of(path, tokenizer, count=4, length=32).text

    return sample


def lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def numbers_in(text):
    return [int(number) for number in re.findall(r"line (\d+) ", text)]


def test_a_small_text_is_taken_whole(sample):
    text = "a café\n\n" + "and tea " * 500 + '\n{"text": 1}'
    assert sample("\n" + text + "\n", "data.txt") == text


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt", "data"])
def test_records_give_their_texts_and_chats(sample, name):
    records = [{"text": "a\u2028b", "id": 1}, {"text": ""}, {"messages": CHAT, "text": None}]
    assert sample(lines(records), name) == "a\u2028b\n\n<user>Thé?<assistant>Oui."


def test_other_json_in_a_text_file_is_text(sample):
    assert sample('{"name": "tea"}\n', "data.txt") == '{"name": "tea"}'


@pytest.mark.parametrize("is_json", [False, True])
def test_a_large_file_is_sampled_evenly_however_it_was_saved(sample, is_json):
    texts = [f"line {n} has thé" for n in range(50_000)]
    records = [{"text": text} for text in texts]
    clean, name = (lines(records), "a.jsonl") if is_json else ("\n".join(texts), "a.txt")
    found = sample(clean, name)
    assert 4000 < len(found) < 10_000
    assert {n // 10_000 for n in numbers_in(found)} == set(range(5))
    assert sample(clean.replace("\n", "\r\n").encode("utf-8-sig"), name) == found
    if is_json:
        spaced = lines(records, ensure_ascii=False, separators=(",", ":")).replace("\n", "\n\n")
        assert sample("\n" + spaced.rstrip(), name) == found


def test_long_records_are_shortened_so_that_many_are_sampled(sample):
    found = sample(lines({"text": f"line {n} " + "x" * 50_000} for n in range(12)))
    assert numbers_in(found) == list(range(12)) and len(found) < 10_000


def test_memory_does_not_grow_with_the_file(sample):
    content = b"the tea sells the cafe\n" * 1_000_000
    sample("tea", "data.txt")
    tracemalloc.start()
    sample(content, "data.txt")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(content) / 50


def test_it_stops_reading_a_huge_file_and_says_so(sample, monkeypatch, capsys):
    monkeypatch.setattr(calibration_files, "_MOST_CHARACTERS", 10_000)
    assert max(numbers_in(sample(lines({"text": f"line {n} "} for n in range(9999))))) < 1000
    assert "Only the first 10,0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ('{"text": "cut', "line 2: it is not JSON"),
        ('["tea"]', "line 2: it is not a JSON object"),
        ('{"prompt": "tea"}', r"line 2: .* its fields are \['prompt'\]"),
        ('{"text": 5}', "line 2: it needs a string as 'text', but has 5"),
        ('{"text": null}', "line 2: it needs a string as 'text', but has null"),
        ('{"text": "\\ud83d"}', "line 2: .*surrogates"),
        ('{"messages": [{"from": "human", "value": "tea"}]}', "line 2: .* each with a 'role'"),
        ('{"messages": [{"role": "user"}]}', "line 2: .* as 'content', but has null"),
        ('{"messages": [{"role": "user", "content": [{"type": "video"}]}]}', "line 2: .*video"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "doesn't take"),
    ],
)
def test_a_bad_record_is_named(sample, second_line, message):
    with pytest.raises(ValueError, match=message):
        sample('{"text": "tea"}\n' + second_line)


def test_other_mistakes_are_named(sample):
    chat = lines([{"messages": CHAT}])
    with pytest.raises(ValueError, match="has no chat template"):
        sample(chat, template=None)
    with pytest.raises(ValueError, match="line 1: Roles must alternate"):
        sample(chat, template="{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ValueError, match="give each record a line of its own"):
        sample(json.dumps([{"text": "tea"}], indent=2), "data.json")
    with pytest.raises(ValueError, match="has no text"):
        sample(lines([{"text": " "}, {"messages": []}]))


PARTS_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% endfor %}"
    "{% endfor %}"
)


@pytest.mark.parametrize("template", [TEMPLATE, PARTS_TEMPLATE])
def test_strings_and_parts_suit_either_kind_of_template(sample, template, capsys):
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]
    for chat in (CHAT, parts):
        assert sample(lines([{"messages": chat}]), template=template) == "<user>Thé?<assistant>Oui."
    assert not capsys.readouterr().err


def test_whatever_the_model_is_not_shown_is_named(sample, capsys):
    chat = [{"role": "system", "content": "Be brief."}, CHAT[0], CHAT[1] | {"tool_calls": [{}]}]
    record = {"messages": chat, "tools": [{"name": "brew"}], "answer": "tea"}
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    sample(lines([{"text": "tea"}, record]), template=template)
    told = capsys.readouterr().err.splitlines()
    names = [re.search(r"'(\w+)'.*line 2", line.partition(" use ")[2])[1] for line in told]
    assert names == ["system", "tools", "tool_calls", "answer"]


def test_a_call_of_a_tool_has_no_content_and_its_result_is_any_json(sample, capsys):
    template = TEMPLATE.replace("m.content", "m.content or m.tool_calls[0]")
    call = {"role": "assistant", "content": None, "tool_calls": ["brew"]}
    chat = [CHAT[0], call, {"role": "tool", "content": [{"cups": 2}]}]
    found = sample(lines([{"messages": chat}]), template=template)
    assert found == '<user>Thé?<assistant>brew<tool>[{"cups": 2}]' and not capsys.readouterr().err
