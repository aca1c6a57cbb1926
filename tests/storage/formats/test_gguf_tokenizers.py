"""llama.cpp gives the tokens of the model's own tokenizer, or the export says where it won't."""

import copy
import json
import re
import string
import warnings

import gguf
import pytest
import transformers as hf
from other_tools import (
    CORPUS,
    GPT_2,
    byte_tokenizer,
    llama_cpp,
    needs_llama_cpp,
    piece_tokenizer,
    splitting_by,
    wrapped,
)
from tiny_gguf import build, edited, written
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from torchq._integrations.transformers.load import tokenizer_of
from torchq._storage.formats.gguf import preparing
from torchq._storage.formats.notes import Notes
from torchq.transformers import export

pytestmark = pytest.mark.filterwarnings("error:torchq")

SAMPLE = (
    f"{CORPUS[0]}Steps:\n\n1. Go\n\n2.  It'S  12345 or  7,\n/ camelCase café 日本語 🙂</s> next\t "
)
ENDINGS, LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
WORDS = rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}%s| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
WORDS += (SPACES := r"|\s*[\r\n]+|\s+(?!\S)|\s+")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASES = rf"{LEAD}{UPPER}*{LOWER}+%s|{LEAD}{UPPER}+{LOWER}*%s|\p{{N}}%s"
CASES += rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{SPACES}"
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT_2])
WITH_MARKS = (
    rf"{ENDINGS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{SPACES}"
)
SYMBOLS = (
    rf"[{re.escape(string.punctuation)}][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
)
DEEPSEEK = pre_tokenizers.Sequence(
    [
        pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated"),
        pre_tokenizers.Split(Regex("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"), "isolated"),
        splitting_by(rf"{SYMBOLS}| ?[\p{{P}}\p{{S}}]+[\r\n]*{SPACES}"),
    ]
)
EARLIER_DEEPSEEK = pre_tokenizers.Sequence(
    [
        pre_tokenizers.Split(Regex(pattern), "isolated")
        for pattern in (
            "[\r\n]",
            r"\s?[A-Za-zÀ-ÖØ-öø-ƺ]+",
            r"\s?[!-/:-~\u3000-\u3002]+",
            r"\s+$",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        )
    ]
    + [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False, use_regex=False)]
)
TOKENIZERS = {
    "gpt-2": byte_tokenizer,
    "smollm": lambda: byte_tokenizer(DIGITS),
    "qwen2": lambda: byte_tokenizer(splitting_by(WORDS % "")),
    "qwen35": lambda: byte_tokenizer(splitting_by(WITH_MARKS)),
    "deepseek-llm": lambda: without_numbers(byte_tokenizer(EARLIER_DEEPSEEK)),
    "deepseek-v3": lambda: byte_tokenizer(DEEPSEEK),
    "dbrx": lambda: byte_tokenizer(splitting_by(WORDS % "{1,3}")),
    "llama-bpe": lambda: byte_tokenizer(splitting_by(WORDS % "{1,3}"), ignore_merges=True),
    "tekken": lambda: byte_tokenizer(splitting_by(CASES % ("", "", "")), ignore_merges=True),
    "gpt-4o": lambda: byte_tokenizer(splitting_by(CASES % (f"{ENDINGS}?", f"{ENDINGS}?", "{1,3}"))),
    "llama 2": lambda: piece_tokenizer(True),
    "gemma": lambda: piece_tokenizer(False),
}


@pytest.fixture(scope="module")
def model():
    return build(num_hidden_layers=1)


def tokens_in_llama_cpp(path, text):
    (file := path.with_name("text")).write_text(text, "utf-8")
    return json.loads(llama_cpp("tokenize", "-m", path, "-f", file, "--ids", "--no-escape"))


def changed(tokenizer, **parts):
    tokenizer = copy.deepcopy(tokenizer)
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


def with_model(tokenizer, words=(), **options):
    """Adds whole words that no merge makes, and sets options of the BPE model."""
    fields = json.loads(tokenizer.backend_tokenizer.to_str())
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["special"]]
    known = fields["model"]["vocab"]
    known |= {word: len(known) + n for n, word in enumerate(words)}
    fields["model"] |= options
    return wrapped(fields)


def without_numbers(tokenizer):
    fields = json.loads(tokenizer.backend_tokenizer.to_str())
    own, is_number = fields["model"], re.compile("[0-9]{2}").search
    own["merges"] = [pair for pair in own["merges"] if not is_number("".join(pair))]
    own["vocab"] = {"~".join(w) if is_number(w) else w: n for w, n in own["vocab"].items()}
    return wrapped(fields)


def test_digits_that_llama_cpp_would_join_are_refused(model, tmp_path):
    with pytest.raises(ValueError, match="would join the digits"):
        written(model, tmp_path, tokenizer=byte_tokenizer(EARLIER_DEEPSEEK))


def with_token(tokenizer, *tokens, template=None):
    (tokenizer := copy.deepcopy(tokenizer)).add_tokens(list(tokens))
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_tokenizes_as_transformers_does(name, model, tmp_path):
    warnings.filterwarnings("ignore", ".*(combining marks|normalized option of '<think>')")
    path = written(model, tmp_path, tokenizer=(tokenizer := TOKENIZERS[name]()))
    sample = SAMPLE + "<think>so" * (name != "llama 2")
    assert tokens_in_llama_cpp(path, sample) == tokenizer.encode(sample)
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.ggml.pre"].contents() in (name, "default")
    assert fields["tokenizer.chat_template"].contents() == tokenizer.chat_template


@needs_llama_cpp
@pytest.mark.parametrize(("name", "kind"), [("smollm", "GPT2"), ("gemma", "Llama")])
def test_the_models_own_file_counts_and_not_transformers_class(name, kind, model, tmp_path):
    TOKENIZERS[name]().save_pretrained(tmp_path)
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    rebuilt = getattr(hf, f"{kind}Tokenizer").from_pretrained(tmp_path, **roles)
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(SAMPLE).ids
    assert rebuilt.encode(SAMPLE) != expected
    assert tokens_in_llama_cpp(written(model, tmp_path, tokenizer=rebuilt), SAMPLE) == expected


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smollm", {"tokenizer.ggml.pre": "refact"}),
        ("llama-bpe", {"tokenizer.ggml.add_bos_token": None}),
        ("gemma", {}),
        ("gemma", {"tokenizer.ggml.add_space_prefix": None, "general.name": "Phi 3 (phi3)"}),
    ],
)
def test_a_files_tokenizer_is_read_and_saved_as_llama_cpp_has_it(name, changes, model, tmp_path):
    tokenizer = with_model(TOKENIZERS[name](), ["Ġabstraction"] * (name != "gemma"))
    tokenizer.add_tokens("<|endoftext|>", special_tokens=True)
    path = edited(written(model, tmp_path, tokenizer=tokenizer), changes)
    tokenizer_of(path).save_pretrained(tmp_path / "saved")
    again = hf.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert again.encode(SAMPLE) == tokens_in_llama_cpp(path, SAMPLE)
    assert again.decode(again.encode(" a b"), skip_special_tokens=True) == " a b"
    assert (again.eos_token, again.chat_template) == ("</s>", tokenizer.chat_template)


@needs_llama_cpp
def test_gemma_4s_kind_of_vocabulary_is_read(model, tmp_path):
    tokenizer = TOKENIZERS["gemma"]()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    keys = {"model": "gemma4", "pre": None, "merges": list(map(" ".join, merges))}
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path, sample = (
        edited(written(model, tmp_path, tokenizer=tokenizer), changes),
        SAMPLE.replace("\n", " "),
    )
    assert (
        tokenizer_of(path).encode(sample)
        == tokens_in_llama_cpp(path, sample)
        == tokenizer.encode(sample)
    )


def test_a_qwen_file_that_is_older_than_the_key_for_its_split_has_qwens(tmp_path):
    path = written(build("qwen2"), tmp_path, tokenizer=(tokenizer := TOKENIZERS["qwen2"]()))
    old = tokenizer_of(edited(path, {"tokenizer.ggml.pre": None}))
    assert old.encode(SAMPLE) == tokenizer.encode(SAMPLE)


def test_a_file_whose_split_is_unknown_has_no_tokenizer(model, tmp_path):
    with pytest.raises(ValueError, match="splits words as 'jais-2'"):
        tokenizer_of(edited(written(model, tmp_path), {"tokenizer.ggml.pre": "jais-2"}))


@needs_llama_cpp
def test_ignore_merges_is_carried_or_changes_nothing(model, tmp_path):
    whole = with_model(TOKENIZERS["llama-bpe"](), ["Ġabstraction"])
    assert "Ġabstraction" in whole.tokenize(SAMPLE)
    for tokenizer in (whole, with_model(byte_tokenizer(), ignore_merges=True)):
        path = written(model, tmp_path, tokenizer=tokenizer)
        assert tokens_in_llama_cpp(path, SAMPLE) == tokenizer.encode(SAMPLE)


def stripping(text):
    return AddedToken(text, rstrip=True, normalized=False, special=True)


@needs_llama_cpp
def test_phi_3s_tokens_drop_the_spaces_after_them(model, tmp_path):
    warnings.filterwarnings("ignore", ".*option of '<think>'")
    kept = AddedToken("<|endoftext|>", normalized=False, special=True)
    added = kept, *map(stripping, ("</s>", "<|user|>", "<|end|>"))
    tokenizer = with_token(piece_tokenizer(True), *added, template="<|user|>\na<|end|>\n")
    sample = "<|user|>\nthe<|end|>\n  a</s> b<|endoftext|> c"
    path = written(model, tmp_path, tokenizer=tokenizer)
    assert tokens_in_llama_cpp(path, sample) == tokenizer.encode(sample)


def wrapping(template):
    return processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])


def in_every_chat(**options):
    return with_token(byte_tokenizer(), AddedToken("<|x|>", **options), template="a <|x|>b <|x|> ")


PREFIXED = pre_tokenizers.ByteLevel(add_prefix_space=True)
REFUSED = {
    "splits a text": lambda: byte_tokenizer(splitting_by("e")),
    "splits a text into words": lambda: byte_tokenizer(PREFIXED),
    "in none of the ways": lambda: byte_tokenizer(splitting_by(WORDS % "{1,9}")),
    "normalizer.*NFKC": lambda: changed(byte_tokenizer(), normalizer=normalizers.NFKC()),
    "normalizer.*Replace": lambda: changed(
        byte_tokenizer(), normalizer=normalizers.Replace("q", "k")
    ),
    "normalizer.*Lowercase": lambda: changed(
        piece_tokenizer(False), normalizer=normalizers.Lowercase()
    ),
    "ignore_merges=True.*' abstraction'": lambda: with_model(
        TOKENIZERS["qwen2"](), ["Ġabstraction"], ignore_merges=True
    ),
    "ignore_merges=False": lambda: with_model(
        TOKENIZERS["tekken"](), ["Ġabstraction"], ignore_merges=False
    ),
    "dropout=0.1": lambda: with_model(byte_tokenizer(), dropout=0.1),
    "is not SentencePiece's": lambda: piece_tokenizer(False, has_every_merge=False),
    "which llama.cpp would join": lambda: changed(
        piece_tokenizer(False), pre_tokenizer=pre_tokenizers.Split("e", "isolated")
    ),
    "can add only the bos": lambda: changed(byte_tokenizer(), post_processor=wrapping("</s> $A")),
    "only the bos and the eos": lambda: changed(
        byte_tokenizer(), post_processor=wrapping("<s> <s> $A")
    ),
    "rstrip option.*every chat": lambda: in_every_chat(rstrip=True),
    "lstrip option.*every chat": lambda: in_every_chat(lstrip=True),
    "single_word option.*every chat": lambda: in_every_chat(single_word=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_tokenizer_that_would_differ_on_common_text_is_refused(message, model, tmp_path):
    tokenizer = REFUSED[message]()
    with pytest.raises(ValueError, match=message):
        written(model, tmp_path, tokenizer=tokenizer)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match=message):
        preparing.request_for(model, tokenizer, "int4", Notes())


def test_a_tokenizer_is_needed(model, tmp_path):
    with pytest.raises(ValueError, match="pass it as `tokenizer`"):
        export(model, tmp_path / "a.gguf", "gguf")


FIRST = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
# Each has a text for which llama.cpp does give other tokens.
TOLD = {
    "no NFC normalizer": (
        lambda: changed(byte_tokenizer(), normalizer=normalizers.NFC()),
        "cafe\u0301",
    ),
    "rstrip option of '<x>'": (lambda: with_token(byte_tokenizer(), stripping("<x>")), "<x> a"),
    "lstrip option of '<x>'": (
        lambda: with_token(byte_tokenizer(), AddedToken("<x>", lstrip=True)),
        "a <x>",
    ),
    "normalized option of '<think>'": (lambda: piece_tokenizer(True), "a<think>"),
    "adds a space after each special token": (
        lambda: changed(piece_tokenizer(False), normalizer=None, pre_tokenizer=FIRST),
        "a</s>b",
    ),
    "ordinary text '<eos>' for a stop token": (
        lambda: with_model(byte_tokenizer(), ["<eos>"]),
        "a<eos>",
    ),
    "at combining marks": (
        lambda: with_model(TOKENIZERS["tekken"](), ["eÌģ"]),
        "e\u0301",
    ),
}


@needs_llama_cpp
@pytest.mark.parametrize("message", TOLD)
def test_a_difference_on_rare_text_is_told_of_before_any_work(message, model, tmp_path):
    make, rare = TOLD[message]
    with pytest.warns(UserWarning, match=message):
        path = written(model, tmp_path, tokenizer=(tokenizer := make()))
    preparing.request_for(model, tokenizer, "int4", notes := Notes())
    assert message in " ".join(notes.new_lines())
    assert tokens_in_llama_cpp(path, CORPUS[0]) == tokenizer.encode(CORPUS[0])
    assert tokens_in_llama_cpp(path, rare) != tokenizer.encode(rare)
