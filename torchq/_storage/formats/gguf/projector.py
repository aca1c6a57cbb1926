"""Describes a model's vision tower as llama.cpp has it, for the file that it calls `mmproj`."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._storage.formats.gguf.parameters import Parameter, Piece, neighbours, plain
from torchq._storage.formats.notes import Notes

# Each maps a pattern for the end of a layer's name to the tensor's name.
_BLOCK = {
    r"(?:self_attn|attention)\.([qkv])_proj": r"attn_\2",
    r"attn\.qkv": "attn_qkv",
    r"self_attn\.([qk])_norm": r"attn_\2_norm",
    r"(?:self_attn|attention|attn)\.(?:out_|o_)?proj": "attn_out",
    r"(?:layer_norm1|norm1|attention_norm|input_layernorm)": "ln1",
    r"(?:layer_norm2|norm2|ffn_norm|pre_feedforward_layernorm)": "ln2",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
    r"mlp\.(?:linear_)?fc1": "ffn_up",
    r"mlp\.(?:linear_)?fc2": "ffn_down",
    r"(?:feed_forward|mlp)\.(gate|up|down)_proj": r"ffn_\2",
}
_TOWER = {
    **{rf"(?:layers|blocks)\.(\d+)\.{end}": rf"v.blk.\1.{name}" for end, name in _BLOCK.items()},
    r"(?:patch_embedding|patch_conv|patch_embed\.proj|patch_embedder\.input_proj)": "v.patch_embd",
    r"(?:position_embedding|pos_embed)": "v.position_embd",
    r"(?:post_layernorm|merger\.norm)": "v.post_ln",
    "ln_pre": "v.pre_ln",
    "vision_tower": "v",
}
_CONNECTORS = {
    r"modality_projection\.proj": "mm.model.fc",
    r"(?:mm_input|embedding)_projection": "mm.input_projection",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
    r"merger\.linear_fc1": "mm.0",
    r"merger\.linear_fc2": "mm.2",
    r"deepstack_merger_list\.(\d+)\.(?:linear_)?(\w+)": r"v.deepstack.\1.\2",
    r"multi_modal_projector\.linear_(\d)": r"mm.\1",
    r"multi_modal_projector\.(?:layer_)?norm": "mm.input_norm",
    r"patch_merger\.merging_layer": "mm.patch_merger",
}
# A SigLIP tower's own head has no part in a language model.
_SEEING = re.compile(
    r"model\.(vision_model|vision_tower|visual|connector|multi_modal_projector|embed_vision)\.(?!head)"
)
# The file holds these too, under their own names.
BUFFERS = "input_min", "input_max", "output_min", "output_max", "std_bias", "std_scale"
# A weight may be its layer's, its `linear` child's, or a bare parameter with such an ending.
_ROLE = re.compile(rf"(.*?)(?:(?:\.linear\.|[._])weight|_table|\.(bias|{'|'.join(BUFFERS)}))")
# These have the numbers that PIL gives them.
_RESAMPLINGS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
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


def _gemma4(config: Any, images: Any) -> dict[str, Any]:
    own = config.vision_config
    heads, base = own.num_attention_heads, own.rope_parameters["rope_theta"]
    if own.num_key_value_heads != heads or own.head_dim * heads != own.hidden_size or base != 100:
        raise ValueError("its vision tower has other heads than llama.cpp's Gemma 4")
    return {
        "projector.scale_factor": own.pooling_kernel_size,
        "attention.layer_norm_epsilon": float(own.rms_norm_eps),
    }


def _lfm2(config: Any, images: Any) -> dict[str, Any]:
    if config.projector_hidden_act != "gelu" or not config.projector_bias:
        raise ValueError("its projector lacks the GELU or the biases of llama.cpp's LFM2")
    if images.resample not in _RESAMPLINGS:
        raise ValueError(f"llama.cpp can't resize an image with resample={images.resample!r:.80}")
    return {
        "projector.scale_factor": config.downsample_factor,
        "image_resize_algo": _RESAMPLINGS[images.resample],
        "preproc_min_tiles": images.min_tiles if images.do_image_splitting else 1,
        "preproc_max_tiles": images.max_tiles if images.do_image_splitting else 1,
        "preproc_tile_size": images.tile_size,
        "preproc_max_pixels_tolerance": float(images.max_pixels_tolerance),
    }


# For each type of model, llama.cpp's name for its projector, and its own settings.
_KINDS: Mapping[str, tuple[str, Callable[[Any, Any], dict[str, Any]]]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), ("idefics3", _idefics3)),
    "gemma3": ("gemma3", _gemma3),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("qwen3vl_merger", _qwen3_vl)
    ),
    "mistral3": ("pixtral", _pixtral),
    "gemma4": ("gemma4v", _gemma4),
    "lfm2_vl": ("lfm2", _lfm2),
}


def described(model: Any, processor: Any, notes: Notes) -> Described | None:
    """Returns None if the model has no tower that torchq can write."""
    config, images = model.config, getattr(processor, "image_processor", None)
    is_known = config.model_type in _KINDS and type(model).__module__.startswith("transformers.")
    if not is_known or config.vision_config is None:
        return None
    if images is None:
        notes.add("there is no mmproj file, since the model's image processor is not known")
        return None
    (kind, own_settings), tower = _KINDS[config.model_type], config.vision_config
    activation = getattr(tower, "hidden_act", None) or tower.hidden_activation
    if activation not in _ACTIVATIONS:
        raise ValueError(f"its vision tower has the activation {activation!r:.80}")
    is_normalized = getattr(images, "do_normalize", True)
    own = {
        # llama.cpp wants this even of a tower that takes any size.
        "image_size": getattr(tower, "image_size", 16 * tower.patch_size),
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
        f"clip.use_{_ACTIVATIONS[activation]}": True,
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
    layer, role = found.groups("weight") if (found := _ROLE.fullmatch(name)) else ("", "")
    for pattern, template in (_CONNECTORS | _TOWER).items():
        if match := re.fullmatch(rf".*\.{pattern}", layer):
            tensor = f"{match.expand(template)}.{role}"
            break
    else:
        raise ValueError(f"llama.cpp has no place for {name!r}")
    # These are numbered by the block that they follow.
    tensor = re.sub(
        r"(?<=deepstack\.)\d+", lambda n: str(tower.deepstack_visual_indexes[int(n[0])]), tensor
    )
    if len(shape) == 5:
        return _by_frame(tensor, shape)
    if len(shape) == 2 and tensor == "v.patch_embd.weight":
        return _as_filters(tensor, shape, tower.patch_size)
    if not shape:
        return Parameter(shape, [Piece(tensor, (1,))], 1)
    whole = plain(tensor, shape)._replace(shift=float(tensor == "mm.soft_emb_norm.weight"))
    if kind == "pixtral" and re.search(r"attn_[qk]\.", tensor):
        pick = partial(neighbours, tower.hidden_size // tower.num_attention_heads)
        return whole._replace(pieces=[Piece(tensor, shape, pick)])
    return whole


def _as_filters(tensor: str, shape: tuple[int, ...], side: int) -> Parameter:
    """A linear layer takes a patch pixel by pixel, and llama.cpp's filter channel by channel."""
    columns = torch.arange(shape[1], device="cpu").view(side * side, -1).T
    piece = Piece(tensor, (shape[0], len(columns), side, side))
    return Parameter(shape, [piece], shape[0], columns=columns.flatten())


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
