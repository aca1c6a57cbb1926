"""Builds the tokenizer that gives the tokens that llama.cpp does for a file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from torchq._storage.formats.gguf import header, word_splits
from torchq._storage.formats.gguf.vocabulary import PHI_3_KEEPS, ROLES, TEMPLATE
from torchq._text import printable

Keys = Mapping[str, Any]
_ADDED = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED


def read(path: Path) -> Any:
    own = {key.removeprefix("tokenizer.ggml."): x for key, x in header.opened(path)[0].items()}
    try:
        return _built(own)
    # tokenizers raises a bare Exception for a damaged vocabulary.
    except Exception as error:
        cause = f"torchq: can't read the tokenizer of {path}: {error!s:.400}"
        raise ValueError(printable(cause)) from error


def _list(own: Keys, key: str, kind: type, count: int | None = None) -> list[Any]:
    found = own.get(key)
    is_list = type(found) is list and all(type(each) is kind for each in found)
    if not is_list or not found or count not in (None, len(found)):
        raise ValueError(f"its tokenizer.ggml.{key} is missing or damaged")
    return list(found)


def _built(own: Keys) -> Any:
    tokens, model = _list(own, "tokens", str), own.get("model")
    usual = {"token_type": [int(TokenType.NORMAL)] * len(tokens)}
    kinds = _list({**usual, **own}, "token_type", int, len(tokens))
    if model not in _BUILDERS:
        raise ValueError(f"its model is {model!r:.80}; torchq knows {', '.join(_BUILDERS)}")
    backend, defaults = _BUILDERS[model](own, tokens, kinds)
    own = {**defaults, **own}
    is_phi_3 = re.search("phi-?3", str(own.get("general.name")).lower()) is not None
    backend.add_tokens(
        [
            AddedToken(
                text,
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
                rstrip=is_phi_3 and text not in PHI_3_KEEPS,
            )
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in _ADDED
        ]
    )
    ids = {role: own.get(f"{key}_token_id") for key, role in ROLES.items()}
    ids = {role: n for role, n in ids.items() if type(n) is int and 0 <= n < len(tokens)}
    if model == "bert":
        ids["cls"] = ids.pop("bos")
        ends: Any = [(backend.id_to_token(ids[role]), ids[role]) for role in ("sep", "cls")]
        backend.post_processor = processors.BertProcessing(*ends)
    marks = {key: bool(own.get(key)) for key in ("add_bos_token", "add_eos_token")}
    templates = {
        k.removeprefix(TEMPLATE)[1:] or "default": x
        for k, x in own.items()
        if k.startswith(TEMPLATE) and type(x) is str
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=templates if len(templates) > 1 else templates.get("default"),
        **({} if model == "bert" else marks),
        **{f"{role}_token": backend.id_to_token(n) for role, n in ids.items()},
    )


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    return {text: number for number, text in enumerate(tokens)}


def _merges(own: Keys) -> list[tuple[str, str]]:
    pairs = ((each, each.index(" ", 1)) for each in _list(own, "merges", str))
    return [(each[:at], each[at + 1 :]) for each, at in pairs]


def _of_bytes(own: Keys, tokens: list[str], kinds: list[int]) -> tuple[Any, Keys]:
    # Files of Qwen1.5 and GPT-2 are older than this key.
    stated = own.get(
        "pre", {"gpt2": "gpt-2"}.get(name := str(own.get("general.architecture")), name)
    )
    if (split := word_splits.USUAL_NAMES.get(str(stated))) is None:
        known = ", ".join(word_splits.PATTERNS)
        raise ValueError(f"it splits words as {own.get('pre')!r:.80}; torchq knows {known}")
    takes_words = split in word_splits.IGNORE_MERGES
    backend = Tokenizer(models.BPE(_vocabulary(tokens), _merges(own), ignore_merges=takes_words))
    backend.pre_tokenizer, backend.decoder = word_splits.pre_tokenizer(split), decoders.ByteLevel()
    return backend, {"add_bos_token": takes_words}


def _with_byte_fallback(tokens: list[str], merges: list[tuple[str, str]], adds_space: bool) -> Any:
    backend = Tokenizer(models.BPE(_vocabulary(tokens), merges, byte_fallback=True))
    steps = [normalizers.Prepend("▁")] * adds_space
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    spaces, strip = decoders.Replace("▁", " "), decoders.Strip(" ", left=len(steps))
    backend.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), strip])
    return backend


def _of_pieces(own: Keys, tokens: list[str], kinds: list[int]) -> tuple[Any, Keys]:
    """SentencePiece joins any two tokens that make a third, the best scored first."""
    scores, known = _list(own, "scores", float, len(tokens)), set(tokens)
    ordinary = (n for n, kind in enumerate(kinds) if kind == TokenType.NORMAL)
    ranked = (tokens[n] for n in sorted(ordinary, key=lambda n: -scores[n]))
    pairs = ((text[:at], text[at:]) for text in ranked for at in range(1, min(len(text), 256)))
    merges = [pair for pair in pairs if known.issuperset(pair)]
    backend = _with_byte_fallback(tokens, merges, bool(own.get("add_space_prefix", True)))
    return backend, {"add_bos_token": True, "bos_token_id": 1, "eos_token_id": 2}


def _of_gemma_4(own: Keys, tokens: list[str], kinds: list[int]) -> tuple[Any, Keys]:
    return _with_byte_fallback(tokens, _merges(own), False), {"add_bos_token": True}


def _of_words(own: Keys, tokens: list[str], kinds: list[int]) -> tuple[Any, Keys]:
    """The file marks the start of a word, where WordPiece marks the rest."""
    normalizer = normalizers.BertNormalizer(
        lowercase=bool(own.get("normalizer.lowercase", True)),
        strip_accents=own.get("normalizer.strip_accents"),
    )
    for number, (text, kind) in enumerate(zip(tokens, kinds, strict=True)):
        if text.startswith("▁") or kind == TokenType.NORMAL:
            tokens[number] = text[1:] if text.startswith("▁") else f"##{text}"
    ids = {
        "bos_token_id": own.get("cls_token_id", 101),
        "seperator_token_id": 102,
        "padding_token_id": 0,
    }
    unknown = own.get("unknown_token_id", 100)
    backend = Tokenizer(models.WordPiece(_vocabulary(tokens), unk_token=tokens[unknown]))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend, ids | {"unknown_token_id": unknown}


_BUILDERS = {"gpt2": _of_bytes, "llama": _of_pieces, "gemma4": _of_gemma_4, "bert": _of_words}
