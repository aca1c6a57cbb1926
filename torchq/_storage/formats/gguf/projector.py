"""Describes a model's vision tower as llama.cpp has it, for the file that it calls `mmproj`."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from torchq._storage.formats.gguf.parameters import Parameter, Piece, neighbours, plain
from torchq._storage.formats.notes import Notes

# Each maps a pattern for the end of a layer's name to the tensor's name.
_BLOCK = {
    r"(?:self_attn|attention)\.([qkv])_proj": r"attn_\2",
    r"attn\.qkv": "attn_qkv",
    r"(?:self_attn\.out_proj|attention\.o_proj|attn\.proj)": "attn_out",
    r"(?:layer_norm1|norm1|attention_norm)": "ln1",
    r"(?:layer_norm2|norm2|ffn_norm)": "ln2",
    r"(?:mlp\.(?:linear_)?fc1|feed_forward\.up_proj)": "ffn_up",
    r"(?:mlp\.(?:linear_)?fc2|feed_forward\.down_proj)": "ffn_down",
    r"feed_forward\.gate_proj": "ffn_gate",
}
_TOWER = {
    **{rf"(?:layers|blocks)\.(\d+)\.{end}": rf"v.blk.\1.{name}" for end, name in _BLOCK.items()},
    r"(?:patch_embedding|patch_conv|patch_embed\.proj)": "v.patch_embd",
    r"(?:position_embedding|pos_embed)": "v.position_embd",
    r"(?:post_layernorm|merger\.norm)": "v.post_ln",
    "ln_pre": "v.pre_ln",
}
_CONNECTORS = {
    r"modality_projection\.proj": "mm.model.fc",
    "mm_input_projection": "mm.input_projection",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
    r"merger\.linear_fc1": "mm.0",
    r"merger\.linear_fc2": "mm.2",
    r"deepstack_merger_list\.(\d+)\.(?:linear_)?(\w+)": r"v.deepstack.\1.\2",
    r"multi_modal_projector\.linear_(\d)": r"mm.\1",
    r"multi_modal_projector\.norm": "mm.input_norm",
    r"patch_merger\.merging_layer": "mm.patch_merger",
}
_SEEING = re.compile(r"model\.(vision_model|vision_tower|visual|connector|multi_modal_projector)\.")
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu", "gelu": "gelu", "silu": "silu"}


class Described(NamedTuple):
    """`place` takes a parameter's name and shape, and gives None unless it is the tower's."""

    settings: dict[str, Any]
    place: Callable[[str, tuple[int, ...]], Parameter | None]
    extra_tensors: dict[str, Tensor]


def _idefics3(config: Any, images: Any) -> dict[str, Any]:
    return {
        "projector.scale_factor": config.scale_factor,
        "preproc_image_size": images.size["longest_edge"],
    }


def _gemma3(config: Any, images: Any) -> dict[str, Any]:
    side = config.vision_config.image_size // config.vision_config.patch_size
    return {"projector.scale_factor": side // math.isqrt(config.mm_tokens_per_image)}


def _qwen3_vl(config: Any, images: Any) -> dict[str, Any]:
    own = config.vision_config
    if (own.temporal_patch_size, own.spatial_merge_size) != (2, 2):
        raise ValueError("its vision tower doesn't join two frames and two by two patches")
    taps = getattr(own, "deepstack_visual_indexes", ())
    return {
        "image_size": math.isqrt(own.num_position_embeddings) * own.patch_size,
        "block_count": own.depth,
        "attention.head_count": own.num_heads,
        "spatial_merge_size": 2,
        "is_deepstack_layers": [n in taps for n in range(own.depth)],
    }


def _pixtral(config: Any, images: Any) -> dict[str, Any]:
    found = config.projector_hidden_act, config.vision_feature_layer
    if (*found, config.vision_config.rope_parameters["rope_theta"]) != ("gelu", -1, 10_000):
        raise ValueError("its vision tower has other settings than llama.cpp's Pixtral")
    return {"spatial_merge_size": config.spatial_merge_size, "attention.layer_norm_epsilon": 1e-5}


# For each type of model, llama.cpp's name for its projector, and its own settings.
_KINDS: Mapping[str, tuple[str, Callable[[Any, Any], dict[str, Any]]]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), ("idefics3", _idefics3)),
    "gemma3": ("gemma3", _gemma3),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("qwen3vl_merger", _qwen3_vl)
    ),
    "mistral3": ("pixtral", _pixtral),
}


def described(model: Any, processor: Any, notes: Notes) -> Described | None:
    """Returns None if the model has no tower that torchq can write."""
    config, images = model.config, getattr(processor, "image_processor", None)
    if config.model_type not in _KINDS or not type(model).__module__.startswith("transformers."):
        return None
    if images is None:
        notes.add("there is no mmproj file, since the model's image processor is not known")
        return None
    (kind, own_settings), tower = _KINDS[config.model_type], config.vision_config
    if tower.hidden_act not in _ACTIVATIONS:
        raise ValueError(f"its vision tower has hidden_act={tower.hidden_act!r:.80}")
    is_normalized = getattr(images, "do_normalize", True)
    own = {
        "image_size": getattr(tower, "image_size", None),
        "patch_size": tower.patch_size,
        "embedding_length": tower.hidden_size,
        "feed_forward_length": tower.intermediate_size,
        "block_count": getattr(tower, "num_hidden_layers", None),
        "attention.head_count": getattr(tower, "num_attention_heads", None),
        "attention.layer_norm_epsilon": float(getattr(tower, "layer_norm_eps", 1e-6)),
        "projection_dim": config.text_config.hidden_size,
        "image_mean": list(map(float, images.image_mean)) if is_normalized else [0.0] * 3,
        "image_std": list(map(float, images.image_std)) if is_normalized else [1.0] * 3,
    } | own_settings(config, images)
    settings = {f"clip.vision.{key}": value for key, value in own.items()} | {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        f"clip.use_{_ACTIVATIONS[tower.hidden_act]}": True,
    }
    extra = {}
    if kind == "pixtral":
        table = model.get_input_embeddings()
        token = processor.tokenizer.convert_tokens_to_ids("[IMG_BREAK]")
        extra["v.token_embd.img_break"] = table.weight[token].detach()
    return Described(settings, partial(_place, kind, tower), extra)


def _place(kind: str, tower: Any, name: str, shape: tuple[int, ...]) -> Parameter | None:
    if not _SEEING.match(name):
        return None
    layer, role = (
        name[: name.rindex("_" if name.endswith("_weight") else ".")],
        name.endswith("bias"),
    )
    for pattern, template in (_CONNECTORS | _TOWER).items():
        if match := re.fullmatch(rf".*\.{pattern}", layer):
            tensor = f"{match.expand(template)}.{'bias' if role else 'weight'}"
            break
    else:
        raise ValueError(f"llama.cpp has no place for {name!r}")
    # These are numbered by the block that they follow.
    tensor = re.sub(
        r"(?<=deepstack\.)\d+", lambda n: str(tower.deepstack_visual_indexes[int(n[0])]), tensor
    )
    if len(shape) == 5:
        return _by_frame(tensor, shape)
    found = plain(tensor, shape)._replace(shift=float(tensor == "mm.soft_emb_norm.weight"))
    if kind == "pixtral" and re.search(r"attn_[qk]\.", tensor):
        pick = partial(neighbours, tower.hidden_size // tower.num_attention_heads)
        return found._replace(pieces=[Piece(tensor, shape, pick)])
    return found


def _by_frame(tensor: str, shape: tuple[int, ...]) -> Parameter:
    """llama.cpp has a filter for each of a patch's two frames."""
    outputs, channels, _, *sides = shape
    pieces = [
        Piece(tensor + ending, (outputs, channels, *sides), partial(_alternate, frame))
        for frame, ending in enumerate(("", ".1"))
    ]
    return Parameter(shape, pieces, outputs * channels * 2)


def _alternate(first: int, rows: Tensor) -> Tensor:
    return rows[first::2]
