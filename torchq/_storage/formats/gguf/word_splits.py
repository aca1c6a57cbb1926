"""The ways in which llama.cpp splits a text into words, before it merges each word's bytes."""

import itertools
from typing import Any

from tokenizers import Regex, pre_tokenizers

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# The letters that have a case, but for the ranges that DeepSeek V2 leaves out.
_CASED = (
    r"[\p{LC}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]"
)


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{digits}|{others}|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# The patterns of the tokenizer that each value of `tokenizer.ggml.pre` stands for.
PATTERNS = {
    "gpt-2": [_GPT_2],
    "smollm": [r"\p{N}", _GPT_2],
    "qwen2": [_by_word("")],
    "qwen35": [_by_word("", r"\p{L}\p{M}")],
    "dbrx": [_by_word("{1,3}")],
    "llama-bpe": [_by_word("{1,3}")],
    "tekken": [_by_case("", "")],
    "gpt-4o": [_by_case(f"{_ENDINGS}?", "{1,3}")],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?{_CASED}+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        r"[\u0800-\u9fa5\uac00-\ud7ff]+",
        # llama.cpp keeps digits together, which changes nothing unless a token has two.
        r"\p{N}",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _SPACES,
    ],
}
# llama.cpp's other names for the same.
_ALIASES = {
    "gpt-2": "phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "qwen2": "deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open",
    "dbrx": "smaug-bpe",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2",
    "gpt-4o": "llama4 kanana2 talkie minimax-m2",
}
USUAL_NAMES = {each: name for name in PATTERNS for each in [name, *_ALIASES.get(name, "").split()]}
# With these, llama.cpp takes a word whole if the vocabulary has it, and by default adds a bos.
IGNORE_MERGES = "llama-bpe", "tekken"
# For these, llama.cpp's patterns know only ASCII's cases, and no combining marks.
APPROXIMATE = "tekken", "gpt-4o"
# Every run of three from each class of character that a pattern may tell apart.
_CLASSES = "aZéÉ日カ\u093f1²./_' \t\n\r\u00a0🙂"
PROBE = "He'S it's we're I'VE I'm he'll she'd don't camelCase 12345678901 " + "".join(
    map("".join, itertools.product(_CLASSES, repeat=3))
)


def pre_tokenizer(name: str) -> Any:
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*steps, as_bytes])


def names_for(splitter: Any) -> list[str]:
    """Goes by what a pre-tokenizer does to a text, since one split can be written in many ways."""
    words = splitter and splitter.pre_tokenize_str(PROBE)
    return [name for name in PATTERNS if words == pre_tokenizer(name).pre_tokenize_str(PROBE)]
