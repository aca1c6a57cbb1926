"""The command line: quantizes, judges, converts, lists, serves or chats with a model."""

import argparse
import signal
import sys
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from torchq import __version__
from torchq._cli.inspect_checkpoint import inspect
from torchq._cli.terminal import cause_of, escaping_output
from torchq._recipes import PRESETS
from torchq._text import printable_lines

# llama.cpp's names for the types of a GGUF file.
_MIXES = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"),
    *("Q3_K", "Q4_K", "Q5_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
)


def with_transformers(module: str, command: str, argument: Any) -> Any:
    """Imports transformers only for a command that needs it. Its absence is a clear error."""
    import_module("torchq.transformers")
    return getattr(import_module(f"torchq._cli.{module}"), command)(argument)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but got {text!r}")
    return int(text)


def _count(text: str) -> int:
    return 0 if text == "0" else _positive(text)


def _recipe_name(text: str) -> str:
    """Neither a preset's name nor llama.cpp's depends on its case."""
    return text.upper() if text.upper() in _MIXES else text.lower()


def _add_output(command: argparse.ArgumentParser) -> None:
    add, formats = command.add_argument, ["torchq", "gguf", "compressed-tensors"]
    add("--out", required=True, type=Path, help="a new or empty folder, or a new .gguf file")
    add("--format", choices=formats, help="default: gguf for a .gguf file, or else torchq")
    add("--split-size", metavar="SIZE", help="for GGUF, the most in one file, such as 40GB")


def _add_running_model(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a name on the Hub, a folder or a GGUF file")
    add("--recipe", choices=PRESETS, help="for a float model (default: int8)")
    add(
        "--cache-size",
        metavar="SIZE",
        help="the most for keys and values, such as 2GB (default: a quarter of the memory)",
    )


def _settle_output(options: argparse.Namespace) -> None:
    """Makes `format` agree with the name of `out`, which for GGUF is then that of the file."""
    suffix = options.out.suffix.lower()
    is_mix = getattr(options, "recipe", None) in _MIXES
    options.format = options.format or ("gguf" if suffix == ".gguf" or is_mix else "torchq")
    if options.format != "gguf" and (is_mix or options.split_size):
        option = f"--recipe {options.recipe}" if is_mix else "--split-size"
        raise ValueError(f"{option} is for GGUF; use it with --format gguf")
    if suffix in (".safetensors", ".onnx") or (suffix == ".gguf" and options.format != "gguf"):
        writes = "a .gguf file" if options.format == "gguf" else "a folder"
        raise ValueError(
            f"--out names a {suffix} file, but the format {options.format} is written as {writes}"
        )
    if options.format == "gguf" and suffix != ".gguf":
        options.out /= "model.gguf"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchq", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("chat", help="talk with a language model")
    command.set_defaults(run=partial(with_transformers, "chat", "chat"))
    _add_running_model(command)
    command.add_argument("--system", metavar="TEXT", help="a system prompt")

    command = commands.add_parser("serve", help="serve a model by OpenAI's protocol")
    command.set_defaults(run=partial(with_transformers, "serve", "serve"))
    _add_running_model(command)
    add = command.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, which is this machine alone")
    add("--port", type=_count, default=8000, help="default: %(default)s; 0 takes a free one")
    add(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a LoRA adapter, which a request chooses by giving NAME as its model",
    )
    add(
        "--max-requests",
        type=_positive,
        default=128,
        metavar="COUNT",
        help="to run or to wait; any more are refused (default: %(default)s)",
    )

    command = commands.add_parser("quantize", help="quantize a Hugging Face model")
    command.set_defaults(run=partial(with_transformers, "commands", "quantize"))
    add = command.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    _add_output(command)
    add(
        "--recipe",
        type=_recipe_name,
        choices=[*PRESETS, *_MIXES],
        help="default: int8, or int4 for GGUF",
    )
    add(
        "--calibration",
        metavar="FILE",
        help="text or JSON Lines like the inputs, auto or none (default: auto below 8 bits)",
    )
    add("--float-inputs", action="store_true", help="round only the weights, which is slower")
    add("--max-size", metavar="SIZE", help="the most for the weights, such as 88MB")
    add(
        "--test-windows",
        type=_count,
        default=4,
        help="to measure the error on (default: %(default)s)",
    )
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

    command = commands.add_parser("eval", help="measure a model, or how far it is from another")
    command.set_defaults(run=partial(with_transformers, "evaluation", "evaluate"))
    add = command.add_argument
    add("model", metavar="MODEL", help="a name on the Hub, a folder or a GGUF file")
    add("--reference", metavar="MODEL", help="the model to compare with, such as the float one")
    add("--text", type=Path, metavar="FILE", help="text or JSON Lines (default: Python's manual)")
    add("--windows", type=_positive, default=16, help="of that text (default: %(default)s)")
    add("--window-size", type=_positive, default=512, help="in tokens (default: %(default)s)")
    add("--device", help="where to work, such as cuda (default: the CPU)")

    command = commands.add_parser("convert", help="give a quantized model another format")
    command.set_defaults(run=partial(with_transformers, "commands", "convert"))
    command.add_argument(
        "model", metavar="MODEL", help="a name on the Hub, a folder or a GGUF file"
    )
    _add_output(command)

    command = commands.add_parser("inspect", help="list a checkpoint's layers")
    command.set_defaults(run=inspect)
    command.add_argument("checkpoint", type=Path, help="a file, or a folder that holds a model")
    return parser


def main(arguments: list[str] | None = None) -> None:
    with escaping_output():
        options = _parser().parse_args(arguments)
        try:
            if "out" in options:
                _settle_output(options)
            options.run(options)
        except Exception as error:
            if sys.flags.dev_mode:
                traceback.print_exc()
            cause = cause_of(error)
            # Libraries meet a damaged file with errors of every class.
            if not isinstance(
                error, OSError | ValueError | ImportError | RuntimeError | MemoryError
            ):
                name = options.model if "model" in options else options.checkpoint
                cause = f"can't use {name}, whose config or other files may be damaged: {cause}"
            raise SystemExit(printable_lines(f"torchq: {cause}")) from None


def run() -> None:
    """Runs `main` as a program. A kill or a hang-up acts as Ctrl-C does, to remove drafts."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, _interrupt)
    try:
        main()
    except KeyboardInterrupt as interruption:
        print("torchq: interrupted", file=sys.stderr)
        # A shell stops its script only if the program died of the signal.
        number = interruption.args[0] if interruption.args else signal.SIGINT
        signal.signal(number, signal.SIG_DFL)
        sys.stdout.flush()
        signal.raise_signal(number)


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)
