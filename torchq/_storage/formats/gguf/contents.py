"""Works out all that a model's GGUF file will hold, and refuses a model that it can't."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from torchq._models.slots import Slot, slots_of
from torchq._storage.formats.gguf import generation, model_config, projector, vocabulary
from torchq._storage.formats.gguf.architectures import Architecture, decoder_of
from torchq._storage.formats.gguf.metadata import Metadata
from torchq._storage.formats.gguf.parameters import HEAD, Parameter, parameters_of, table_of
from torchq._storage.formats.notes import Notes
from torchq._text import printable
from torchq.nn._layers import QuantizedLayer

Held = Slot | Tensor


class Contents(NamedTuple):
    """`weights` has what the model holds for each parameter that is written, by the same name."""

    settings: dict[str, Any]
    parameters: dict[str, Parameter]
    weights: dict[str, Held]
    extra_tensors: dict[str, Tensor]


class Plan(NamedTuple):
    """`vision` is the file that llama.cpp calls `mmproj`."""

    architecture: Architecture
    model: Contents
    vision: Contents | None

    @property
    def takes_tensor_scales(self) -> bool:
        """llama.cpp would give a layer's bias the scale too."""
        names = (each.pieces[0].name for each in self.model.parameters.values())
        has_biases = any(re.search(r"(attn|ffn)_\w+\.bias", name) for name in names)
        return self.architecture.has_tensor_scales and not has_biases


def plan_for(model: Any, processor: Any, notes: Notes) -> Plan:
    """Describes the model, and refuses it unless that description reads back as the same model.

    `processor` may be a tokenizer, or another GGUF file.
    """
    decoder, architecture = decoder_of(model)
    if (tokenizer := getattr(processor, "tokenizer", processor)) is None:
        raise ValueError("torchq: a GGUF file holds the model's tokenizer; pass it as `tokenizer`")
    config = decoder.config
    try:
        settings, factors = model_config.written(decoder, architecture, notes)
        parameters = parameters_of(config, architecture)
        shapes = {piece.name: piece.shape for each in parameters.values() for piece in each.pieces}
        returned = model_config.read(Metadata(settings), architecture, shapes, factors)
        model_config.check(decoder, returned, architecture)
        modules = _modules(model, decoder, architecture)
        weights = _weights(modules, parameters)
        if isinstance(tokenizer, Path):
            settings |= vocabulary.copied(tokenizer)
        else:
            settings |= vocabulary.written(tokenizer, config.vocab_size, notes)
        if architecture.head != "none":
            settings = _with_generation(settings, model, returned, notes)
            _settle_head(weights, table_of(parameters), architecture)
        vision = _vision(model, processor, notes)
    except ValueError as error:
        cause = printable(str(error))
        raise ValueError(f"torchq: can't write this model as GGUF: {cause}") from error
    if vision:
        own = architecture.settings.beside_tower(model.config.vision_config)
        settings |= {f"{architecture.name}.{key}": value for key, value in own.items()}
    for ending, gain in architecture.settings.gains(config, returned).items():
        for name in (name for name in weights if name.endswith(ending)):
            parameters[name] = parameters[name]._replace(gain=gain)
    _note_others(model, {*modules.values()}, vision, notes)
    return Plan(architecture, Contents(settings, parameters, weights, factors), vision)


def _with_generation(
    settings: dict[str, Any], model: Any, returned: Any, notes: Notes
) -> dict[str, Any]:
    config = getattr(model, "generation_config", None) or GenerationConfig()
    generation.read_tokens(settings, returned.vocab_size)
    settings = generation.with_stop_tokens(settings, config, returned.vocab_size)
    return settings | generation.written_sampling(config, returned.max_position_embeddings, notes)


def _settle_head(weights: dict[str, Held], table: str, architecture: Architecture) -> None:
    is_tied = _stored(weights[HEAD]) is _stored(weights[table])
    if is_tied and architecture.head != "required":
        del weights[HEAD]
    elif architecture.head == "tied":
        raise ValueError("its head is not tied to its table, as llama.cpp takes it to be")


def _modules(model: Any, decoder: Any, architecture: Architecture) -> dict[str, Any]:
    """Returns the language model's, by the names that they have once a file is loaded."""
    prefix = architecture.prefix.removesuffix(".")
    modules = dict(decoder.named_modules(prefix=prefix, remove_duplicate=False))
    if architecture.head == "none":
        return {name: each for name, each in modules.items() if not name.startswith("pooler")}
    return modules | dict(model.get_output_embeddings().named_modules(prefix="lm_head"))


def _weights(modules: Mapping[str, Any], parameters: Mapping[str, Parameter]) -> dict[str, Held]:
    """Returns the modules' weights, having checked that they are those of the config."""
    found = {
        f"{at}.{role}": held
        for at, module in modules.items()
        for role, held in _own(module).items()
    }
    for name, held in found.items():
        if name not in parameters:
            raise ValueError(f"llama.cpp has no place for {name!r}")
        shape, expected = shape_of(held), parameters[name].shape
        if shape != expected:
            raise ValueError(f"{name!r} is {list(shape)}, but its config makes it {list(expected)}")
    for name in (name for name in parameters if name not in found):
        at, _, role = name.rpartition(".")
        if (
            buffer := dict(modules[at].named_buffers()).get(role) if at in modules else None
        ) is None:
            raise ValueError(f"it lacks {name!r}, which its config calls for")
        found[name] = buffer
    return found


def _vision(model: Any, processor: Any, notes: Notes) -> Contents | None:
    if not (described := projector.described(model, processor, notes)):
        return None
    settings, place, extra_tensors = described
    parameters, weights = {}, {}
    for at, module in model.named_modules():
        buffers = {n: x for n, x in module.named_buffers(recurse=False) if n in projector.BUFFERS}
        for role, held in (_own(module) | buffers).items():
            if parameter := place(name := f"{at}.{role}", shape_of(held)):
                parameters[name], weights[name] = parameter, held
    return Contents(settings, parameters, weights, extra_tensors)


def _note_others(model: Any, written: set[Any], vision: Contents | None, notes: Notes) -> None:
    seeing = {name.rpartition(".")[0] for name in vision.weights} if vision else set()
    for name, module in model.named_modules():
        is_written = module in written or name in seeing or name.startswith("pooler")
        if not is_written and _own(module):
            notes.add("GGUF holds the language model alone, so {} are left out", name)


def _own(module: Any) -> dict[str, Held]:
    """Returns a module's parameters by name, with a slot for each that is a matrix."""
    # A model that has no float weight left holds an empty one, for its dtype.
    floats = {name: x for name, x in module.named_parameters(recurse=False) if x.numel()}
    return floats | {slot.name: slot for slot in slots_of(module)}


def shape_of(held: Held) -> tuple[int, ...]:
    if isinstance(held, Slot):
        held = held.kind.as_weight(held.layer, held.name, torch.empty(held.size, device="meta"))
    return tuple(held.shape)


def _stored(held: Held) -> object:
    if not isinstance(held, Slot):
        return held
    return held.matrix if isinstance(held.layer, QuantizedLayer) else held.weight
