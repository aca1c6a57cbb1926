"""The keys that say what a file is, where it came from and under what licence."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import gguf

_PHI_3 = re.compile(r"(phi)-?(3)", re.IGNORECASE)
_LICENCE_KEYS = {"license": "", "license_name": ".name", "license_link": ".link"}


class Origin(NamedTuple):
    """What is known of a model beside its weights.

    Attributes:
        name: Its name on the Hub, or else that of its folder. It is never a whole path.
        card: The metadata of its model card.
        pooling: How an embedder pools its tokens, in sentence-transformers' words.
    """

    name: str = ""
    card: Mapping[str, Any] = {}
    pooling: str | None = None

    @property
    def licence(self) -> dict[str, str]:
        stated = {key: self.card.get(key) for key in _LICENCE_KEYS}
        stated = {
            k: ", ".join(map(str, x)) if isinstance(x, list) else x for k, x in stated.items()
        }
        return {key: value for key, value in stated.items() if isinstance(value, str) and value}


def is_descriptive(key: str) -> bool:
    return re.match(r"general\.(name|basename|size_label|license|base_model)", key) is not None


def settings_of(origin: Origin, parameters: int) -> dict[str, Any]:
    owner, _, name = origin.name.rpartition("/")
    size = gguf.utility.model_weight_count_rounded_notation(parameters, min_digits=2)
    found: dict[str, Any] = {"type": "model", "size_label": size}
    if name:
        # llama.cpp changes the tokenizer of a model with such a name, unless a space parts it.
        found["name"] = _PHI_3.sub(r"\1 \2", name)
        found |= {"base_model.count": 1, "base_model.0.name": name}
        found |= {"base_model.0.organization": owner} if owner else {}
    found |= {f"license{_LICENCE_KEYS[key]}": text for key, text in origin.licence.items()}
    return {f"general.{key}": value for key, value in found.items()}


def merged(description: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The tokenizer may need a name for llama.cpp to know it by, which then joins the model's."""
    both = {**description, **settings}
    if settings.get("general.name") == "phi-3" and "general.name" in description:
        both["general.name"] = f"{description['general.name']} (phi-3)"
    return both
