"""Describes a tokenizer as llama.cpp takes it, and reads back the tokens that end a text."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from torchq._storage.formats.gguf import header

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# llama.cpp knows each way of splitting a text into words by a name. These are their patterns.
_SPLITS = {
    "gpt-2": [_GPT_2],
    "smollm": [r"\p{N}", _GPT_2],
    "qwen2": [_by_word("")],
    "dbrx": [_by_word("{1,3}")],
    "tekken": [_by_case("", "")],
    "gpt-4o": [_by_case(f"{_ENDINGS}?", "{1,3}")],
}
# This one splits as dbrx does, and then takes a word whole if the vocabulary has it.
_WHOLE_WORDS = {"dbrx": "llama-bpe"}
_PROBE = (
    "He'S  said: \"it's camelCase_X\"/\n/  12345678 a1, 3.14\r\n\n\t café 日本語です नमस्ते 🙂!!\n "
)
# Files often give only one of the tokens that end a turn, since llama.cpp knows these by name.
_ENDS_OF_TURNS = "<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>", "<|return|>", "<|call|>"
_END_KEYS = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]


def written(tokenizer: Any, size: int, ends: Sequence[int]) -> dict[str, Any]:
    """Returns the settings for a model with this many rows in its table, and these last tokens."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if model.get("type") != "BPE":
        raise ValueError(
            f"torchq: a GGUF export needs a BPE tokenizer, but this {type(tokenizer).__name__} is "
            f"{model.get('type', 'not backed by the tokenizers library')}"
        )
    has_bytes = bool(model.get("byte_fallback"))
    tokens, kinds = _tokens(tokenizer, size, has_bytes=has_bytes)
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    own: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    if has_bytes:
        # llama.cpp joins the pair whose token has the best score, and so needs no merges.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        own |= {"model": "llama", "pre": "default"}
        own["scores"] = [-float(ranks.get(token, len(merges))) for token in tokens]
        own["add_space_prefix"] = "".join(tokenizer.tokenize("a")) != "a"
    else:
        own |= {"model": "gpt2", "pre": _split_name(backend, bool(model.get("ignore_merges")))}
        own["merges"] = [" ".join(pair) for pair in merges]
    marked, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
    own["add_bos_token"] = marked[:1] != bare[:1]
    own["add_eos_token"] = marked[-1:] != bare[-1:]
    for key, role in (("bos", "bos"), ("unknown", "unk"), ("padding", "pad")):
        number = getattr(tokenizer, f"{role}_token_id")
        own |= {f"{key}_token_id": number} if number is not None and number < size else {}
    settings = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    numbers = [n for n in dict.fromkeys([tokenizer.eos_token_id, *ends]) if n is not None]
    settings |= zip(_END_KEYS, (n for n in numbers if n < size), strict=False)
    templates = tokenizer.chat_template or {}
    for name, text in ({"default": templates} if isinstance(templates, str) else templates).items():
        settings["tokenizer.chat_template" + f".{name}" * (name != "default")] = text
    # By this name llama.cpp knows to drop the spaces after a special token.
    if any(token.rstrip for token in tokenizer.added_tokens_decoder.values()) and {
        *("<s>", "</s>", "<unk>", "<|endoftext|>")
    } <= set(tokens):
        settings["general.name"] = "phi-3"
    return settings


def copied(path: Path) -> dict[str, Any]:
    """Returns another file's settings, which transformers' tokenizer might not keep."""
    settings = header.opened(path)[0]
    return {k: v for k, v in settings.items() if k.startswith("tokenizer.") or k == "general.name"}


def _tokens(tokenizer: Any, size: int, *, has_bytes: bool) -> tuple[list[str], list[int]]:
    known, added = {n: t for t, n in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    if any(number >= size and number not in added for number in known):
        raise ValueError(f"torchq: the tokenizer has {len(known)} tokens, but the model has {size}")
    tokens, kinds = [], []
    for number in range(size):
        text, kind = known.get(number, f"[PAD{number}]"), TokenType.NORMAL
        if number not in known:
            kind = TokenType.UNUSED
        elif has_bytes and len(text) == 6 and text.startswith("<0x"):
            kind = TokenType.BYTE
        elif has_bytes and number == tokenizer.unk_token_id:
            kind = TokenType.UNKNOWN
        elif number in added:
            kind = TokenType.CONTROL if added[number].special else TokenType.USER_DEFINED
        # llama.cpp looks for added tokens before it marks the spaces, and transformers may do so
        # afterwards. The usual merges reach a token of spaces too.
        if kind == TokenType.USER_DEFINED and has_bytes and not text.strip("▁"):
            kind = TokenType.NORMAL
        tokens.append(text)
        kinds.append(int(kind))
    return tokens, kinds


def _split_name(backend: Any, takes_whole_words: bool) -> str:
    """Goes by what the tokenizer does to a text, since one split can be written in many ways."""
    text = backend.normalizer.normalize_str(_PROBE) if backend.normalizer else _PROBE
    words = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(text)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for name, patterns in _SPLITS.items():
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        if words == pre_tokenizers.Sequence([*steps, as_bytes]).pre_tokenize_str(_PROBE):
            return _WHOLE_WORDS.get(name, name) if takes_whole_words else name
    raise ValueError(
        "torchq: this tokenizer splits a text into words in none of the ways that a GGUF export "
        f"knows, which are those of {', '.join(_SPLITS)} and llama-bpe"
    )


def special_tokens(settings: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Returns the numbers that a config has for the first, the padding and the last tokens."""

    def number(key: str) -> int | None:
        found = settings.get(key)
        return found if isinstance(found, int) and 0 <= found < size else None

    tokens = list(settings.get("tokenizer.ggml.tokens") or ())[:size]
    # GPT-OSS ends each message of a turn with <|end|>, and goes on.
    names = [n for n in _ENDS_OF_TURNS if n != "<|end|>" or "<|return|>" not in tokens]
    ends = [*map(number, _END_KEYS), *(tokens.index(name) for name in names if name in tokens)]
    return {
        "bos_token_id": number("tokenizer.ggml.bos_token_id"),
        "pad_token_id": number("tokenizer.ggml.padding_token_id"),
        "eos_token_id": [n for n in dict.fromkeys(ends) if n is not None] or None,
    }
