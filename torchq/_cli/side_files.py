"""Finds the files of a model that are not its weights, and copies them beside the new weights."""

import glob
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import DryRunError

from torchq._cli.terminal import notice

# What the new files take the place of: the weights, and the settings that describe them.
_REPLACED = re.compile(
    r"config\.json|model(-\d+-of-\d+)?\.safetensors|[^/]*\.index\.json"
    r"|(hf_)?quant(ize|ization)?_config\.json"
)
_HIDDEN = re.compile(r"(.*/)?(\.(?!gitattributes$)|__pycache__).*", re.DOTALL)
# The same weights in other forms. A part with weights of its own has a subfolder, or a .pt file.
_OTHER_FORMS = re.compile(
    r"(onnx|openvino|coreml|original|metal|checkpoint-\d+)/"
    r"|.*\.(onnx([._]data.*)?|gguf|h5|keras|msgpack|ot|tflite|mlmodel|nemo|ckpt)$"
    r"|(?!training_args)[^/]*\.(safetensors|bin|pth)$"
    r"|([^/]*model|consolidated|optimizer)[^/]*\.pt$"
)


class SideFiles(NamedTuple):
    """`paths` maps each name to its file. They may lack a tokenizer's, unless `are_all`."""

    paths: dict[str, Path]
    are_all: bool

    def copy_to(self, folder: Path) -> None:
        for name, path in self.paths.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)


def side_files(model: str) -> SideFiles:
    """Takes a folder or a name on the Hub, from which it downloads only what it returns."""
    if Path(model).is_dir():
        return _in_folder(Path(model).resolve())
    try:
        names = [file.filename for file in snapshot_download(model, dry_run=True)]
    except DryRunError:
        notice(f"The Hub can't be reached, so only the cached files of {model} are carried over.")
        return _in_folder(Path(hf_hub_download(model, "config.json", local_files_only=True)).parent)
    wanted = _wanted(names, lambda name: Path(hf_hub_download(model, name)))
    folder = snapshot_download(model, allow_patterns=["config.json", *map(glob.escape, wanted)])
    return SideFiles({name: Path(folder, name) for name in wanted}, are_all=True)


def _in_folder(folder: Path) -> SideFiles:
    """Follows a link only to where the model is kept, lest a private file be published with it."""
    is_cached = folder.match("models--*/snapshots/*")
    homes = folder, folder.parents[2] if is_cached else (folder / "config.json").resolve().parent
    paths, are_all = {}, True
    for name in _wanted(_names_in(folder), folder.joinpath):
        path = Path(os.path.realpath(folder / name))
        inside = (path.relative_to(home) for home in homes if path.is_relative_to(home))
        if path.is_file() and any(not _HIDDEN.fullmatch(each.as_posix()) for each in inside):
            # A file that can't be read should be found before the work.
            path.open("rb").close()
            paths[name] = path
        else:
            are_all = False
            notice(f"{name} is left out, since {path} is not a file in the model's folder.")
    return SideFiles(paths, are_all)


def _names_in(folder: Path, prefix: str = "") -> Iterator[str]:
    for path in folder.iterdir():
        if not path.is_dir() or path.is_symlink():
            yield prefix + path.name
        elif not _HIDDEN.fullmatch(path.name):
            yield from _names_in(path, f"{prefix}{path.name}/")


def _wanted(listed: Iterable[str], path_of: Callable[[str], Path]) -> list[str]:
    """Drops the weights, in each of their forms, and names all but the ones that are replaced."""
    names = {n for n in listed if not _HIDDEN.fullmatch(n) and not _REPLACED.fullmatch(n)}
    if "adapter_config.json" in names:
        # transformers would load it with the model, and then save the adapter alone.
        raise ValueError("the model has an adapter; merge it, or move the adapter's files away")
    left = {found[0] for name in names if (found := _OTHER_FORMS.match(name))}
    for name in names:
        path = PurePosixPath(name)
        if path.name == "pytorch_model.bin" and f"{path.parent}/model.safetensors" in names:
            left.add(name)
        # Such a subfolder is an earlier result, or a checkpoint from training.
        elif path.name == "config.json" and not _OTHER_FORMS.match(name):
            kind = _model_type(path_of(name))
            if kind and kind == _model_type(path_of("config.json")):
                left.add(f"{path.parent}/")
    if left:
        notice(f"These are left out, as other forms of the weights: {', '.join(sorted(left))}")
    folders = tuple(name for name in left if name.endswith("/"))
    return sorted(name for name in names - left if not name.startswith(folders))


def _model_type(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())["model_type"] if path.is_file() else None
    except (ValueError, LookupError, TypeError):
        return None
