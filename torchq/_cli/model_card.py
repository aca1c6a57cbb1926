"""The model card that goes beside a GGUF file."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from torchq import __version__, _text
from torchq._cli.verdict import Verdict
from torchq._storage import atomic


def card_path(out: Path) -> Path:
    return out.with_suffix(".md")


def write_card(
    out: Path, files: list[Path], origin: Any, method: str, verdict: Verdict | None
) -> None:
    """`method` says how the model was quantized. The card names no folder of this machine."""
    is_published = "/" in origin.name
    base = {"base_model": origin.name, "base_model_relation": "quantized"} if is_published else {}
    data = ModelCardData(**base, **origin.licence, tags=["gguf", "torchq"])
    name = _literal(origin.name)
    lines = [f"---\n{data.to_yaml()}\n---", "", f"# {name}, as GGUF", ""]
    lines += [f"torchq {__version__} made this for llama.cpp from {name}, {method}.", ""]
    lines += ["| File | Size |", "|---|---|"]
    lines += [f"| {_literal(f.name)} | {_text.size_text(f.stat().st_size)} |" for f in files]
    lines += ["", "## Error", ""]
    if verdict is None:
        lines.append("It has not been measured. `torchq eval FILE --reference MODEL` does that.")
    else:
        lines += ["The reference is the float model.", "", "```text", str(verdict), "```"]
    with atomic.replacing(card_path(out)) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"Its model card is {card_path(out)}.")


def _literal(text: str) -> str:
    """Keeps a name from being read as Markdown or HTML."""
    return re.sub(r"[^\w ./-]|(?<!\w)_|_(?!\w)", lambda mark: f"&#{ord(mark[0])};", text)
