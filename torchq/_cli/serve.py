"""The command line's `serve`."""

import argparse
import copy
import socket
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

from torchq import nn
from torchq._cli.opening import open_model, processor_of, session_for
from torchq._cli.terminal import cause_of, notice
from torchq._integrations.transformers.foreign_files import optional_file
from torchq._integrations.transformers.fusing.decoder import fuse_decoder
from torchq._models.slots import quantized_layers
from torchq._quantize_model import quantize_model
from torchq._runtime.fuse import fuse
from torchq._text import size_text

try:
    from torchq._serving import app
    from torchq._serving.embedding import Embedder
    from torchq._serving.generating import Generator
    from torchq._serving.transcribing import Transcriber
    from torchq._serving.worker import Worker
except ImportError as error:
    raise ImportError(f"serve needs torchq's `serving` extra: {error}") from error


def serve(options: argparse.Namespace) -> None:
    adapters, worker = _adapters(options), Worker(session_for(options))
    # A port that is taken shows before the model is loaded.
    with _listener(options.host, options.port) as listener:
        served = _served(options, adapters, worker)
        address, port = listener.getsockname()[:2]
        server = app.build_app(app.Models(served, worker), options.max_requests, address)
        if isinstance(first := served[options.model], Generator):
            size = size_text(worker.session.cache_bytes)
            notice(f"The cache takes up to {size}, and a text up to {first.most_tokens} tokens.")
        host = f"[{address}]" if ":" in address else address
        print(f"Serving {', '.join(served)} at http://{host}:{port}/v1", flush=True)
        app.run(server, listener, worker)


def _adapters(options: argparse.Namespace) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, _, path in (each.partition("=") for each in options.adapter):
        if not (name and path):
            raise ValueError(f"--adapter must be like NAME=PATH, but got {name or path!r}")
        if name in (options.model, *found):
            raise ValueError(f"two models have the name {name!r}")
        found[name] = path
    return found


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise OSError(f"can't listen on port {port} of {host!r}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _served(
    options: argparse.Namespace, adapters: dict[str, str], worker: Worker
) -> dict[str, Any]:
    name = options.model
    is_embedder = not Path(name).is_file() and optional_file(name, "modules.json", {})
    model = None if is_embedder else open_model(options)
    is_generator = model is not None and model.can_generate()
    if model is not None and is_generator and model.main_input_name == "input_ids":
        processor = processor_of(name, needed_by="serving")
        models = {name: model} | {key: _adapted(model, path) for key, path in adapters.items()}
        return {
            k: Generator(k, fuse_decoder(each), processor, worker) for k, each in models.items()
        }
    if adapters:
        raise ValueError("--adapter is for a model that generates text from text")
    if model is None or model.main_input_name == "input_ids":
        return {name: Embedder(name, _embedder(options), worker)}
    if is_generator and model.main_input_name in ("input_features", "input_values"):
        processor = processor_of(name, needed_by="serving")
        return {name: Transcriber(fuse_decoder(model), processor, worker)}
    raise ValueError(f"a {type(model).__name__} doesn't chat, transcribe or embed text")


def _embedder(options: argparse.Namespace) -> Any:
    if Path(options.model).is_file():
        raise ValueError(
            f"embedders are served from folders; run `torchq convert {options.model} --out FOLDER`"
        )
    model = import_module("sentence_transformers").SentenceTransformer(options.model, device="cpu")
    if not quantized_layers(model):
        quantize_model(model, options.recipe or "int8")
    elif options.recipe:
        raise ValueError(f"{options.model} is already quantized, so it takes no --recipe")
    return fuse(model)


def _adapted(model: Any, path: str) -> Any:
    """Returns a copy with the adapter, which shares the quantized weights."""
    peft = import_module("peft")
    shared = {id(each): each for each in model.modules() if isinstance(each, nn.Matrix)}
    try:
        if (kind := peft.PeftConfig.from_pretrained(path).peft_type) != peft.PeftType.LORA:
            raise ValueError(f"its kind is {kind.value}, and not LoRA")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model, shared), path)
    except Exception as error:
        raise ValueError(f"can't use the adapter {path}: {cause_of(error):.500}") from error
    return adapted.get_base_model()
