"""The command line: quantizes a Hugging Face model, or describes a checkpoint."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError

from torchq._models import table
from torchq._models.files import opened
from torchq._models.report import report, scheme_text
from torchq._recipes import PRESETS


def quantize(options: argparse.Namespace) -> None:
    out: Path = options.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{options.out} already exists; name a new or empty folder")
    if options.model.startswith((".", "/")) and not Path(options.model).is_dir():
        raise ValueError(f"{options.model} is not a folder")
    try:
        torch.zeros(1, device=options.device).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"can't work on the device {options.device!r}: {cause}") from None
    text = options.calibration and _read_text(options.calibration)
    from torchq.transformers import TorchQConfig  # isort: skip  Its error says what to install.
    import transformers

    config = transformers.AutoConfig.from_pretrained(options.model)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{options.model} is already quantized")
    processor = _processor(options.model)
    batches = _windows(text, processor, config, options) if text else None
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".torchq-", dir=out if out.exists() else out.parent) as folder:
        name = (config.architectures or ["AutoModel"])[0]
        if not hasattr(transformers, name):
            raise ValueError(f"transformers has no class {name}, which {options.model} needs")
        model = getattr(transformers, name).from_pretrained(
            options.model,
            dtype=options.dtype,
            device_map=options.device,
            quantization_config=TorchQConfig(
                options.recipe, calibration=batches, skip=options.skip
            ),
        )
        draft = Path(folder, "draft")
        for part in filter(None, (model, processor)):
            part.save_pretrained(draft)
        out.mkdir(exist_ok=True)
        # safetensors makes its files private, whatever the umask.
        mode = (draft / "config.json").stat().st_mode
        for file in draft.glob("*.safetensors"):
            file.chmod(mode)
        for file in list(draft.iterdir()):
            file.replace(out / file.name)
    print(report(model))
    print(f"Saved in {options.out}. Import torchq.transformers before from_pretrained loads it.")


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} has no text")
    return text.strip()


def _processor(name: str) -> Any:
    """The tokenizer or other preprocessor, to save beside the model."""
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(name)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        print(f"No tokenizer or preprocessor will be saved: {cause}", file=sys.stderr)
        return None


def _windows(text: str, processor: Any, config: Any, options: argparse.Namespace) -> list[Any]:
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "encode"):
        raise ValueError(f"{options.model} has no tokenizer, so it can't be calibrated on text")
    # Some models keep their first two positions for padding.
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    limits = [getattr(config.get_text_config(), name, None) or 0 for name in names]
    length = min([options.window_size, *(limit - 2 for limit in limits if limit > 2)])
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    # What the tokenizer puts around a text, such as BERT's [CLS] and [SEP].
    marked, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
    if not tokens or not bare:
        raise ValueError(f"the tokenizer of {options.model} finds no tokens in the text")
    start = marked.index(bare[0])
    before, after = marked[:start], marked[start + len(bare) :]
    size = max(length - len(before) - len(after), 1)
    # Spread over the whole text, which may change its subject.
    count = min(options.windows, -(-len(tokens) // size))
    if count < options.windows:
        print(f"The text fills only {count} of {options.windows} windows.", file=sys.stderr)
    starts = torch.linspace(0, max(len(tokens) - size, 0), count, dtype=torch.float64).long()
    batches = []
    for first in starts.tolist():
        ids = torch.tensor([before + tokens[first : first + size] + after], device=options.device)
        batches.append({"input_ids": ids})
        if config.is_encoder_decoder:
            batches[-1]["labels"] = ids
    return batches


def inspect(options: argparse.Namespace) -> None:
    path: Path = options.checkpoint
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} has no .safetensors file")
    with opened(*files) as checkpoint:
        tensors: dict[str, Any] = {name: checkpoint.get(name) for name in checkpoint.stored_names}
        cells = [["layer", "kind", "scheme", "shape", "bytes"]]
        for name, entry in checkpoint.layout.entries.items():
            is_static, is_tied = "input_scale" in entry.parts, entry.matrix != name
            scheme = scheme_text(entry.scheme, entry.inputs.cpu, is_static=is_static)
            scheme += f"; tied to {entry.matrix}" * is_tied
            keys = () if is_tied else checkpoint.layout.matrix_keys(entry).values()
            held = table.size_text(sum(tensors.pop(key).nbytes for key in keys if key in tensors))
            shape = "x".join(map(str, entry.shape))
            cells.append([name or "(model)", entry.kind, scheme, shape, held])
        print(table.as_text(cells, 3))
        rest = table.size_text(sum(tensor.nbytes for tensor in tensors.values()))
        total = table.size_text(sum(file.stat().st_size for file in files))
        others = f"{len(tensors)} other tensors of {rest}"
        print(f"{len(cells) - 1} quantized layers, {others}, {total} in all")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but got {text!r}")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m torchq", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("quantize", help="quantize a Hugging Face model")
    command.set_defaults(run=quantize)
    add = command.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add("--recipe", default="int8", choices=PRESETS, help="default: %(default)s")
    add("--calibration", type=Path, metavar="FILE", help="UTF-8 text like what the model will read")
    add("--windows", type=_positive, default=16, help="of that text (default: %(default)s)")
    add("--window-size", type=_positive, default=512, help="in tokens (default: %(default)s)")
    add(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="a module to leave; * matches anything",
    )
    add(
        "--dtype",
        default="auto",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="of what stays floating (default: the model's own)",
    )
    add("--device", help="where to work, such as cuda (default: the CPU)")

    command = commands.add_parser("inspect", help="list a checkpoint's layers")
    command.set_defaults(run=inspect)
    command.add_argument("checkpoint", type=Path, help="a file, or a folder that holds a model")

    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        sys.exit(f"torchq: {str(error).removeprefix('torchq: ')}")


if __name__ == "__main__":
    main()
