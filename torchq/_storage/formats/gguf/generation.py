"""Turns a generation config's stop tokens and sampling settings into GGUF's, and back."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torchq._storage.formats.gguf.metadata import Metadata
from torchq._storage.formats.notes import Notes

# llama.cpp stops at the token in each of these roles. Where a file leaves a role out, it may find
# the token by one of these names.
_STOP_ROLES = {
    "eos": [],
    "eot": [],
    "eom": [],
    "fim_pad": ["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
    "fim_rep": ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"],
    "fim_sep": ["<|file_sep|>"],
}
# It stops at these whatever the file says.
_STOP_NAMES = [
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>"),
    *("<|flush|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<EOT>", "_<EOT>"),
    *("[EOT]", "[EOS]", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    "<\uff5cend▁of▁sentence\uff5c>",
]
# But it goes on after the first of each of these, in a vocabulary that has the others.
_NOT_STOPS = (
    ("<|end|>", "<|return|>", "<|call|>"),
    ("<|end|>", "<|calls|>", "<|flush|>"),
    ("</s>", "<|tool_response>"),
)
_TOKENS, _SAMPLING = "tokenizer.ggml.tokens", "general.sampling."
# The attribute for each sampling key, and the value that transformers takes if it is not set.
_SAMPLERS = {
    "temp": ("temperature", 1.0),
    "top_k": ("top_k", 50),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
}
# This is transformers' order. By default llama.cpp applies the temperature last.
_ORDER = "penalties;temperature;top_k;top_p;min_p"
# These attributes are carried, or don't choose tokens, or are limits that a caller sets.
_ACCOUNTED = re.compile(
    r"do_sample|temperature|top_k|top_p|min_p|repetition_penalty|(bos|eos|pad)_token_id|max_.*"
    r"|_.*|transformers_version|.*cache.*|.*compile.*|.*assistant.*|output_.*|return_.*"
    r"|.*lookbehind|prefill_chunk_size"
)
_NEUTRAL_AT_ONE = re.compile(r"num_.*|typical_p|(length|encoder_repetition)_penalty|guidance_scale")


def _key(role: str) -> str:
    return f"tokenizer.ggml.{role}_token_id"


def _token(settings: Mapping[str, Any], role: str, size: int) -> int | None:
    """Files mark a role that they lack by an id out of range, which llama.cpp ignores too."""
    found = settings.get(_key(role))
    return found if type(found) is int and 0 <= found < size else None


def stop_tokens(settings: Mapping[str, Any], size: int) -> list[int]:
    """Returns the tokens at which llama.cpp stops, given a file's settings."""
    tokens = settings.get(_TOKENS, [])
    ids = {text: n for n, text in enumerate(tokens)}
    stops = []
    for role, names in _STOP_ROLES.items():
        stated = _token(settings, role, size)
        stops += [ids[name] for name in names if name in ids][:1] if stated is None else [stated]
    stops += [ids[name] for name in _STOP_NAMES if name in ids]
    passed = {ids[names[0]] for names in _NOT_STOPS if all(name in ids for name in names)}
    return [token for token in dict.fromkeys(stops) if token not in passed]


def read_tokens(settings: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Returns a config's first, padding and last tokens, for a vocabulary of this size."""
    tokens = settings.get(_TOKENS)
    if tokens is not None and (not isinstance(tokens, list) or len(tokens) != size):
        raise ValueError(f"its {_TOKENS} is not a list of {size} tokens, as its table has")
    if _key("eos") in settings and _token(settings, "eos", size) is None:
        raise ValueError(f"its eos token is {settings[_key('eos')]!r:.80}, of {size} tokens")
    return {
        "bos_token_id": _token(settings, "bos", size),
        "pad_token_id": _token(settings, "padding", size),
        "eos_token_id": stop_tokens(settings, size) or None,
    }


def with_stop_tokens(settings: Mapping[str, Any], generation: Any, size: int) -> dict[str, Any]:
    """Gives a free role to each of the model's stop tokens that llama.cpp would go past."""
    found, stated = dict(settings), generation.eos_token_id
    wanted = [] if stated is None else [stated] if isinstance(stated, int) else list(stated)
    # The model can't write a token that is beyond its table.
    wanted = [token for token in wanted if 0 <= token < size]
    for role in _STOP_ROLES:
        stops = [] if role == "eos" else stop_tokens(found, size)
        if missing := [token for token in wanted if token not in stops]:
            found.setdefault(_key(role), missing[0])
    if missing := sorted(set(wanted) - set(stop_tokens(found, size))):
        raise ValueError(
            f"llama.cpp would not stop at the tokens {missing} of its eos_token_id; a file has "
            f"room for {len(_STOP_ROLES)}, beside those that llama.cpp knows by name"
        )
    if _key("eos") not in found:
        raise ValueError("it has no eos token, so llama.cpp would stop at an ordinary one")
    return found


def written_sampling(generation: Any, length: int, notes: Notes) -> dict[str, Any]:
    """Returns the settings for a context of this length. What the model leaves unset stays so."""
    stated, own = generation.to_diff_dict(), dict[str, Any]()
    if stated.get("do_sample"):
        own["sequence"] = _ORDER
        own |= {key: type(unset)(stated.get(a, unset)) for key, (a, unset) in _SAMPLERS.items()}
    elif "do_sample" in stated:
        own["temp"] = 0.0
    if stated.get("repetition_penalty", 1) != 1:
        own |= {"penalty_repeat": float(stated["repetition_penalty"]), "penalty_last_n": length}
    for name, value in stated.items():
        is_off = not value and not name.endswith("_id")
        is_neutral = is_off or (value == 1 and _NEUTRAL_AT_ONE.fullmatch(name))
        if not is_neutral and not _ACCOUNTED.fullmatch(name):
            notes.add(f"llama.cpp will generate without {name!r}, which GGUF has no key for")
    return {_SAMPLING + key: value for key, value in own.items()}


def read_sampling(metadata: Metadata, location: str) -> dict[str, Any]:
    """Returns the arguments for a generation config, and warns of those that it can't take."""
    given, found = metadata.unread(_SAMPLING), dict[str, Any]()
    for key, (attribute, unset) in _SAMPLERS.items():
        if (key := _SAMPLING + key) in given:
            least, most = (-1, 1e9) if attribute == "top_k" else (0, 1 if "_p" in key else 1e9)
            found[attribute] = max(type(unset)(metadata.real(key, least=least, most=most)), 0)
    if found:
        found = (
            {"do_sample": False} if found.get("temperature") == 0 else found | {"do_sample": True}
        )
    if (penalty := metadata.real(_SAMPLING + "penalty_repeat", 1)) != 1:
        found["repetition_penalty"] = penalty
    # transformers has one order, and penalizes every earlier token.
    whole = [-1, metadata.integer("context_length")]
    fixed: dict[str, list[Any]] = {"sequence": [_ORDER], "penalty_last_n": whole}
    lost = [
        key
        for key in metadata.unread(_SAMPLING)
        if metadata.take(key) not in fixed.get(key.removeprefix(_SAMPLING), [0])
    ]
    if lost:
        warnings.warn(f"torchq: {location} will generate without {lost!r:.400}", stacklevel=1)
    return found
