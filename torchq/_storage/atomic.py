"""The one way to write files: as drafts, which take their places only once they are all whole."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from torchq._platform import reserve_space

PathLike = str | os.PathLike[str]
DRAFT_PREFIX = ".torchq-"


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a draft of `path` to write. Files that are written beside the draft go with it."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"torchq: can't save in {path.parent}, which is not a folder")
    _check_is_writable(path)
    with _naming(path), _drafting(path.parent) as drafts:
        yield drafts / path.name


@contextmanager
def replacing_in(folder: PathLike) -> Iterator[Path]:
    """Gives an empty folder to fill, whose files then go to `folder`, which is made if need be."""
    folder = Path(folder).resolve()
    with _naming(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _drafting(folder) as drafts:
            yield drafts


def reserve(draft: Path, size: int) -> None:
    """Raises the system's own error now if the draft can't take this many bytes."""
    with draft.open("wb") as file:
        reserve_space(file, size)
        file.truncate(0)


def check_is_file(path: Path) -> None:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(f"torchq: {path} is a folder; name a file in it")
    if not stat.S_ISREG(mode):
        raise OSError(f"torchq: {path} is a pipe, a socket or a device; name a regular file")


@contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    beside = folder if _exists(folder) else folder.parent
    with TemporaryDirectory(prefix=DRAFT_PREFIX, dir=beside) as name:
        # Some libraries make their files private. This one shows what the umask allows.
        (usual := Path(name, "usual")).touch()
        (drafts := Path(name, "drafts")).mkdir()
        yield drafts
        places = {p: folder / p.relative_to(drafts) for p in drafts.rglob("*") if p.is_file()}
        for draft, path in places.items():
            _check_is_writable(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        for draft, path in sorted(places.items()):
            _move(draft, path, (path if path.exists() else usual).stat())


def _exists(path: Path) -> bool:
    """Raises for a name that is too long or out of reach, as `Path.exists` did before 3.14."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _check_is_writable(path: Path) -> None:
    if _exists(path):
        check_is_file(path)
        # Root may write to any file, but one that nobody else may write is meant to stay.
        if not (os.access(path, os.W_OK, effective_ids=True) and path.stat().st_mode & 0o222):
            raise PermissionError(errno.EACCES, "torchq: the file is read-only", str(path))


def _move(draft: Path, path: Path, former: os.stat_result) -> None:
    """Keeps the former owner and mode. Another user's file is overwritten, to stay theirs."""
    try:
        if (former.st_uid, former.st_gid) != (draft.stat().st_uid, draft.stat().st_gid):
            os.chown(draft, former.st_uid, former.st_gid)
    except PermissionError:
        with path.open("r+b") as target, draft.open("rb") as source:
            reserve_space(target, draft.stat().st_size)
            shutil.copyfileobj(source, target)
            target.truncate()
    else:
        draft.chmod(former.st_mode)
        draft.replace(path)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Makes a failure to write a draft an `OSError` that names the user's path."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"torchq: can't write {path}: {error}") from error
    except OSError as error:
        if not error.errno or DRAFT_PREFIX not in str(error.filename or DRAFT_PREFIX):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
