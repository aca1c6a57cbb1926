"""Writes the result of `quantize` or `convert` to the place that `--out` names."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchq import _text
from torchq._cli.side_files import SideFiles
from torchq._cli.terminal import notice
from torchq._integrations.transformers import export
from torchq._integrations.transformers.origins import save_pooling
from torchq._storage import atomic
from torchq._storage.formats.notes import Notes


def journal_of(out: Path) -> Path:
    """Returns the folder in which calibration keeps its work. It has a draft's kind of name."""
    out = out.resolve()
    folder = out if os.path.isdir(out) else out.parent
    return folder / f"{atomic.DRAFT_PREFIX}{out.name:.50}-journal"


@contextmanager
def checked_destination(out: Path, format: str) -> Iterator[None]:
    """Checks `out` before the work, and removes the folders that it made if the work fails."""
    is_file = format == "gguf"
    # A run that was killed can't remove its draft.
    is_empty = out.is_dir() and all(p.name.startswith(atomic.DRAFT_PREFIX) for p in out.iterdir())
    if out.exists() and (is_file or not is_empty):
        wanted = "file" if is_file else "or empty folder"
        raise ValueError(f"{out} already exists; name a new {wanted}")
    # The parts of a split file, the vision tower and the card go beside it.
    stem = glob.escape(out.stem)
    for pattern in (f"{stem}-?????-of-?????.gguf", f"mmproj-{stem}.gguf", f"{stem}.md") * is_file:
        for path in out.parent.glob(pattern):
            raise ValueError(f"{path} already exists; name a new file")
    made = [path for path in (out.resolve(), *out.resolve().parents) if not path.exists()]
    try:
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        with (atomic.replacing if is_file else atomic.replacing_in)(out):
            pass
        yield
    except BaseException:
        if os.path.isdir(journal := journal_of(out)):
            notice(f"The same command will go on from what is finished, which is in {journal}.")
        for folder in made:
            with suppress(OSError):
                folder.rmdir()
        raise


def save_gguf(model: Any, out: Path, processor: Any, notes: Notes, **options: Any) -> list[Path]:
    paths = export.write(model, out, "gguf", processor, notes, **options)
    _announce(paths, " and ".join(map(str, paths)) + ".", notes)
    return paths


def save_folder(model: Any, out: Path, format: str, others: SideFiles, processor: Any) -> None:
    """Writes the weights and the config. The processor is for when `others` may lack its files."""
    advice, notes = "", Notes()
    if "generation_config.json" in others.paths and model.can_generate():
        # The model's own file replaces this one. transformers won't save some that it loads.
        model.generation_config = type(model.generation_config)()
    with atomic.replacing_in(out) as drafts:
        if format == "torchq":
            model.save_pretrained(drafts)
            advice = " Open it with torchq.transformers.load."
        else:
            # Or the export would add its own rendering of the tokenizer.
            model.name_or_path = ""
            export.write(model, drafts, format, None, notes)
        if processor is not None and not others.are_all:
            processor.save_pretrained(drafts)
        if "modules.json" not in others.paths:
            save_pooling(model.config, drafts)
        others.copy_to(drafts)
    _announce(list(out.glob("*.safetensors")), f"{out}.{advice}", notes)


def _announce(weights: list[Path], place: str, notes: Notes) -> None:
    print(f"Saved {_text.size_text(sum(file.stat().st_size for file in weights))} in {place}")
    print_notes(notes)


def print_notes(notes: Notes) -> None:
    for line in notes.new_lines():
        notice(f"In this format, {line}.")
