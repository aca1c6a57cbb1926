"""Turns a tokenizer into GGUF's settings, and says where llama.cpp will differ."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import transformers
from gguf import TokenType
from tokenizers import Tokenizer, decoders
from transformers.utils.hub import cached_file

from torchq._storage.formats.gguf import generation, header, word_splits
from torchq._storage.formats.gguf.description import is_descriptive
from torchq._storage.formats.notes import Notes

_TWO_DIGITS = re.compile("[0-9]{2}")
# Each step of a normalizer that llama.cpp has too, for a tokenizer with byte fallback.
_MARKS_SPACES = (
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
)
# In a model of this name, llama.cpp drops the spaces after every added token but these.
_PHI_3, PHI_3_KEEPS = "phi-3", {"<s>", "<unk>", "<|endoftext|>"}
# GGUF's name for each special token, as it spells it, and transformers'.
ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unknown": "unk",
    "padding": "pad",
    "seperator": "sep",
    "mask": "mask",
}
TEMPLATE = "tokenizer.chat_template"
_WORD_PIECES = {
    "normalizer": {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": True,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "model": {"continuing_subword_prefix": "##"},
}
_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


def written(tokenizer: Any, size: int, notes: Notes) -> dict[str, Any]:
    """Returns the settings for a model with this many rows in its table.

    If llama.cpp would give other tokens for common text, the error's message is the cause.
    """
    fields = _definition(tokenizer)
    if fields["model"]["type"] == "WordPiece":
        return _word_pieces(tokenizer, fields, size)
    model, backend = fields["model"], Tokenizer.from_str(json.dumps(fields))
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise ValueError(f"its tokenizer has {option}={model[option]!r:.80}")
    has_bytes = bool(model.get("byte_fallback")) and "<0x0A>" in model["vocab"]
    _check_normalizer(fields["normalizer"], notes, has_bytes=has_bytes)
    tokens, kinds = _tokens(tokenizer, size, has_bytes=has_bytes)
    ordinary = [text for text, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL]
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    own: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    if has_bytes:
        _check_pairs(backend, ordinary, merges, notes)
        # llama.cpp joins the pair whose token has the best score, and so needs no merges.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        own |= {"model": "llama", "pre": "default"}
        own["scores"] = [-float(ranks.get(token, len(merges))) for token in tokens]
        own["add_space_prefix"] = _adds_a_space(backend, ordinary, notes)
    elif merges:
        own |= {"model": "gpt2", "pre": _split_name(backend, ordinary, notes)}
        own["merges"] = [" ".join(pair) for pair in merges]
    else:
        raise ValueError("its tokenizer has no merges")
    own |= _roles(tokenizer, size)
    settings = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    for number in generation.stop_tokens(settings, size):
        if kinds[number] == TokenType.NORMAL and number != tokenizer.eos_token_id:
            notes.add("llama.cpp takes the ordinary text {} for a stop token", tokens[number])
    templates = tokenizer.chat_template or {}
    for name, text in ({"default": templates} if isinstance(templates, str) else templates).items():
        settings[TEMPLATE + f".{name}" * (name != "default")] = text
    added = {n: token for n, token in tokenizer.added_tokens_decoder.items() if n < size}
    matched = [token for number, token in added.items() if kinds[number] != TokenType.NORMAL]
    is_phi_3 = sum(t.rstrip for t in matched) * 2 > sum(
        t.content not in PHI_3_KEEPS for t in matched
    )
    is_phi_3 = is_phi_3 and PHI_3_KEEPS | {"</s>"} <= set(tokens)
    _check_added_tokens(matched, backend, _chat(tokenizer), notes, is_phi_3=is_phi_3)
    return settings | ({"general.name": _PHI_3} if is_phi_3 else {})


def _word_pieces(tokenizer: Any, fields: Mapping[str, Any], size: int) -> dict[str, Any]:
    """llama.cpp has only the rules of the uncased BERT. It marks the start of a word."""
    for part, wanted in _WORD_PIECES.items():
        found = fields[part] or {}
        if not wanted.items() <= found.items() or found.get("strip_accents") is False:  # type: ignore[attr-defined]
            shown = {key: found.get(key) for key in (*wanted, "strip_accents")}  # type: ignore[misc]
            raise ValueError(f"its tokenizer's {part} is {shown}, and not the uncased BERT's")
    tokens, kinds = _tokens(tokenizer, size, has_bytes=False)
    own = {
        "model": "bert",
        "pre": "default",
        "token_type": kinds,
        "tokens": [
            text if kind != TokenType.NORMAL else text[2:] if text.startswith("##") else f"▁{text}"
            for text, kind in zip(tokens, kinds, strict=True)
        ],
    }
    ids = _special_ids(tokenizer, size) | {"bos_token_id": tokenizer.cls_token_id}
    bare = tokenizer.encode("a", add_special_tokens=False)
    if tokenizer.encode("a") != [ids["bos_token_id"], *bare, ids.get("seperator_token_id")]:
        raise ValueError("its tokenizer doesn't put a text between its cls and sep tokens")
    return {f"tokenizer.ggml.{key}": value for key, value in (own | ids).items()}


def copied(path: Path) -> dict[str, Any]:
    """Returns another file's description and tokenizer, with all that transformers would lose."""
    settings = header.opened(path)[0]
    return {k: v for k, v in settings.items() if k.startswith("tokenizer.") or is_descriptive(k)}


def _definition(tokenizer: Any) -> dict[str, Any]:
    """Returns what the model's `tokenizer.json` says of ordinary text.

    transformers' class for a family keeps that file's vocabulary, but has rules of its own, which
    need not be those that the model was trained with.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    fields: dict[str, Any] = json.loads(backend.to_str()) if backend else {"model": {}}
    if (kind := fields["model"].get("type", "not of the tokenizers library")) not in (
        "BPE",
        "WordPiece",
    ):
        raise ValueError(f"it needs a BPE tokenizer, but its {type(tokenizer).__name__} is {kind}")
    file = _tokenizer_file(tokenizer)
    if file and type(tokenizer) is not transformers.PreTrainedTokenizerFast:
        stored = json.loads(Tokenizer.from_file(file).to_str())
        if stored["model"].get("vocab") == fields["model"]["vocab"]:
            fields |= {key: stored[key] for key in ("normalizer", "pre_tokenizer", "model")}
    return fields


def _tokenizer_file(tokenizer: Any) -> str | None:
    """Looks only on the disk. The vocabulary's own file shows which revision was loaded."""
    beside = tokenizer.init_kwargs.get("vocab_file")
    place = str(Path(beside).parent) if isinstance(beside, str) else tokenizer.name_or_path
    try:
        return cached_file(place, "tokenizer.json", local_files_only=True)
    except (OSError, ValueError):
        return None


def _tokens(tokenizer: Any, size: int, *, has_bytes: bool) -> tuple[list[str], list[int]]:
    known, added = {n: t for t, n in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    if any(number >= size and number not in added for number in known):
        raise ValueError(f"the tokenizer has {len(known)} tokens, but the model has {size}")
    tokens, kinds, unknown = [], [], tokenizer.unk_token_id
    for number in range(size):
        text, kind = known.get(number, f"[PAD{number}]"), TokenType.NORMAL
        if number not in known:
            kind = TokenType.UNUSED
        elif has_bytes and len(text) == 6 and text.startswith("<0x"):
            kind = TokenType.BYTE
        elif has_bytes and number == unknown:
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


def _special_ids(tokenizer: Any, size: int) -> dict[str, Any]:
    ids = {f"{key}_token_id": getattr(tokenizer, f"{role}_token_id") for key, role in ROLES.items()}
    return {key: number for key, number in ids.items() if number is not None and number < size}


def _roles(tokenizer: Any, size: int) -> dict[str, Any]:
    """Returns the special tokens, and whether llama.cpp should put them around a text."""
    ids = _special_ids(tokenizer, size)
    marked, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
    starts, ends = marked[:1] != bare[:1], marked[-1:] != bare[-1:]
    if marked != [ids.get("bos_token_id")] * starts + bare + [ids.get("eos_token_id")] * ends:
        raise ValueError(
            f"its tokenizer turns 'a' into {tokenizer.convert_ids_to_tokens(marked)!r:.200}, and "
            "llama.cpp can add only the bos and the eos token"
        )
    return ids | {"add_bos_token": starts, "add_eos_token": ends}


def _check_normalizer(step: Mapping[str, Any] | None, notes: Notes, *, has_bytes: bool) -> None:
    if step is None or (has_bytes and step in _MARKS_SPACES):
        return
    if step["type"] == "Sequence":
        for each in step["normalizers"]:
            _check_normalizer(each, notes, has_bytes=has_bytes)
    elif step["type"] == "NFC":
        notes.add("llama.cpp has no NFC normalizer, so it differs on text that is not yet in NFC")
    else:
        raise ValueError(f"its tokenizer has the normalizer {step!r:.80}, which llama.cpp lacks")


def _split_name(backend: Any, ordinary: list[str], notes: Notes) -> str:
    if not (names := word_splits.names_for(backend.pre_tokenizer)):
        raise ValueError(
            "its tokenizer splits a text into words in none of the ways that torchq knows, which "
            f"are those of {', '.join(word_splits.PATTERNS)}"
        )
    ignores = backend.model.ignore_merges
    name = next((n for n in names if (n in word_splits.IGNORE_MERGES) == ignores), None)
    if name is None:
        name = names[0]
        _check_merges_reach(backend, ordinary)
    if name == "deepseek-llm" and (number := next(filter(_TWO_DIGITS.search, ordinary), None)):
        raise ValueError(f"llama.cpp would join the digits of {number!r:.80}, which it keeps apart")
    if name in word_splits.APPROXIMATE:
        notes.add(
            "llama.cpp splits words otherwise at combining marks, as in Hindi or Thai, and at "
            "changes of case outside ASCII"
        )
    return name


def _check_merges_reach(backend: Any, ordinary: list[str]) -> None:
    """`ignore_merges` changes nothing if the merges make each whole word into its own token."""
    stated, backend.model.ignore_merges = backend.model.ignore_merges, False
    as_text = decoders.ByteLevel().decode
    for token in ordinary:
        is_missed = len(backend.model.tokenize(token)) > 1
        if is_missed and _words(backend, text := as_text([token])) == [token]:
            raise ValueError(
                f"its tokenizer has ignore_merges={stated}, which llama.cpp lacks for this way of "
                f"splitting words, and which changes the tokens of {text!r:.80}"
            )


def _words(backend: Any, text: str) -> list[str]:
    """Returns the parts of a text that the merges are applied to."""
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    splitter = backend.pre_tokenizer
    return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]


def _check_pairs(
    backend: Any, ordinary: list[str], merges: list[tuple[str, ...]], notes: Notes
) -> None:
    """Like SentencePiece, llama.cpp joins any two tokens that make a third."""
    known, listed = set(ordinary), set(merges)
    pairs = ((token[:n], token[n:]) for token in ordinary for n in range(1, len(token)))
    extra = ["".join(pair) for pair in pairs if pair not in listed and known.issuperset(pair)]
    if len(extra) * 100 > len(merges):
        raise ValueError(
            f"its tokenizer has byte fallback but is not SentencePiece's: llama.cpp would make "
            f"{len(extra)} merges that it lacks, such as one for {extra[0]!r:.80}"
        )
    for token in extra:
        notes.add("llama.cpp has more ways than the tokenizer to merge {}", token)


def _adds_a_space(backend: Any, ordinary: list[str], notes: Notes) -> bool:
    """With byte fallback, llama.cpp marks the spaces, and then takes the text as one word."""
    words, marked = _words(backend, word_splits.PROBE), word_splits.PROBE.replace(" ", "▁")
    if "".join(words) not in (marked, f"▁{marked}"):
        raise ValueError("its tokenizer has byte fallback, but does more than mark the spaces")
    if len(words) > 1:
        for token in ordinary:
            # A space that is added before the token may become a word of its own.
            if not _words(backend, token.replace("▁", " "))[-1].endswith(token):
                raise ValueError(f"its tokenizer splits {token!r:.80}, which llama.cpp would join")
    adds = "".join(words) != marked
    if adds and "".join(_words(backend, " a")) != "▁▁a":
        notes.add(
            "llama.cpp adds a space after each special token and before a text that starts with "
            "one, where this tokenizer may not"
        )
    return adds


def _chat(tokenizer: Any) -> str:
    """Returns a short conversation as the model would be given it, if it has a template for one."""
    try:
        return str(tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True))
    except (ValueError, TypeError, jinja2.TemplateError):
        return ""


def _check_added_tokens(
    tokens: list[Any], backend: Any, chat: str, notes: Notes, *, is_phi_3: bool
) -> None:
    """GGUF has no place for a token's options. They are refused if they would change every chat."""
    for token in tokens:
        text, escaped = token.content, re.escape(token.content)
        is_changed = backend.normalizer and backend.normalizer.normalize_str(text) != text
        # Each option, whether llama.cpp differs in it, and the text in which that shows.
        options = (
            ("rstrip", token.rstrip != (is_phi_3 and text not in PHI_3_KEEPS), rf"{escaped}\s"),
            ("lstrip", token.lstrip, rf"\s{escaped}"),
            ("single_word", token.single_word, rf"\w{escaped}|{escaped}\w"),
            ("normalized", token.normalized and is_changed, escaped),
        )
        for option, differs, pattern in options:
            if differs and re.search(pattern, chat):
                raise ValueError(
                    f"llama.cpp can't follow the {option} option of the token {text!r:.80}, so "
                    "every chat would get other tokens"
                )
            if differs:
                notes.add(f"llama.cpp can't follow the {option} option of {{}}", text)
