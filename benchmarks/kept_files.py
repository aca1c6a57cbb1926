"""Keeps converted and quantized models from one run of a benchmark to the next."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    """Returns the path, after calling `write` to make it unless an earlier run did.

    The path's folder is this model's alone, and appears only once it is complete. So a run that is
    interrupted can't leave a half-quantized model for the next one to time.
    """
    if not path.exists():
        path.parent.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent.parent) as temporary:
            (draft := Path(temporary, "draft")).mkdir()
            write(draft / path.name)
            draft.rename(path.parent)
    return path
