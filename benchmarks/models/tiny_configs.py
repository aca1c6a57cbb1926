"""Builds transformers' generating models at a tiny size, with random weights, and their inputs.

    model = build("qwen3_5", "vision")
    model.generate(**inputs_for(model, lengths=[9, 6]), max_new_tokens=4)

A default config is shrunk by rules on its fields' names, and then by a table of exceptions.
"""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

Fields = dict[str, Any]
Inputs = dict[str, Tensor]
Noise = Callable[..., Tensor]

GROUPS: dict[str, dict[str, str]] = {
    "causal": dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "vision": dict(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "seq2seq": dict(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
    | dict(modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
}
VOCABULARY, WIDTH, HEAD, WINDOW, IMAGE, PATCH, FRAMES = 320, 64, 16, 8, 16, 4, 32
MOST_PARAMETERS = 8_000_000
# Special tokens keep an id below this range, or get one above it.
PLAIN_TOKENS = range(128, 256)

# A number is capped by the first pattern that matches its name.
_CAPS = {
    r"(src_|tgt_|decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"\w*vocab(_size)?(_base)?": 128,
    r"max_\w*(positions|position_embeddings|seq_len)|n_positions|n_ctx|context_length": 256,
    r"original_max_position_embeddings|position_embedding_size": 64,
    r"sliding_window(_size)?|(attention|keep)_(window|chunk)_size|(mamba_)?chunk_size": WINDOW,
    r"local_attention|local_radius|attention_window|\w*attn_chunk_length": WINDOW,
    r"floor_scale|log_scaling_n_floor": WINDOW,
    r"index_topk|indexer_budget|heavily_compressed_attention": WINDOW,
    r"index_(kpool|block_size|compression|topk_blocks|num_\w+_tokens)": 2,
    r"\w*(soft_?cap|softcapping)|swiglu_limit": 2,
    r"\w*(key_value|kv|linear_num_key)_(n_)?heads": 2,
    r"mamba_(n|num)_heads": 8,
    r"\w*_heads|n_head": 4,
    r"base_channels": 32,
    r"num_filters": 4,
    r"num_res_blocks": 1,
    r"qk_head_dim": HEAD + 8,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"\w*(head_?dim|head_size|dim_head|d_head|d_state|state_size)|d_kv|kv_channels": HEAD,
    r"hidden_size_per_layer_input|query_pre_attn_scalar": HEAD,
    r"\w*_rank": 32,
    r"\w*(per_tok|per_token)|moe_k|moe_topk|top_k_experts|\w*shared_experts": 2,
    r"n_groups?|num_expert_group|o_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"\w*_experts|zero_expert_num": 8,
    r"(moe|expert|share)\w*_(size|dim)": 32,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|d_inner|dim_ff|mlp_dim": 96,
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_size|output_dim|projection_dim)": WIDTH,
    r"d_model|n_embd|emb_dim|embedding_dim|word_embed_proj_dim|lru_width|conv_dim": WIDTH,
    r"\w*(_channels|codebook_(dim|size)|num_embeddings|lowrank)|hidden_sizes": WIDTH,
    r"projector_(in|out)put_dim|adapter_\w+_(dim|size)": WIDTH,
    r"(max_|min_)?image_size|max_img_size": IMAGE,
    r"patch_size": PATCH,
    r"num_position_embeddings": 36,
    r"num_query_tokens|mm_tokens_per_image|latent_query_num|resampler_n_latents": 4,
}
# Some default configs leave these unset, though their models need them.
_UNSET = {"head_dim": HEAD, "num_key_value_heads": 2, "decoder_start_token_id": 0}
_UNSET |= {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
_UNSET |= {"image_token_id": VOCABULARY - 1, "image_token_index": VOCABULARY - 1}
_DEPTH = r"(\w+_)?(num_hidden|num|n|encoder|decoder)_layers?|layers|(resampler_)?depth|num_blocks"
# These fields list some of the layers by their numbers.
_LAYER_NUMBERS = r"\w*(_indexes|_idxs|_layer_ids|_indices)|(cross_attention|mlp_only|moe)_layers"
_TOKEN = r"\w*(token_(id|ids|index)|(patch|start|end|newline|res|loc|mask)_id)"

_LINEAR, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}


def _layers(*types: str, name: str = "layer_types") -> Fields:
    return {"num_hidden_layers": len(types), name: list(types)}


def _sections(*sizes: int) -> Fields:
    return {"rope_parameters": {"mrope_section": list(sizes)}}


# What the rules get wrong, and features that released models have and default configs lack.
# A pattern matches the model type of a config or of a part of one. Dicts are merged.
_EXCEPTIONS: dict[str, Fields] = {
    "gemma4_text": _layers(_SLIDING, _FULL, _SLIDING, _FULL)
    | {"num_kv_shared_layers": 2, "global_head_dim": 32, "use_double_wide_mlp": True}
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"final_logit_softcapping": 2.0},
    "gemma4_unified_text|diffusion_gemma_text": {"global_head_dim": 32},
    "gemma4_vision": {"pooling_kernel_size": 2, "num_key_value_heads": 4},
    "gemma3n_text": _layers(_SLIDING, _FULL, _SLIDING, _FULL)
    | {"num_kv_shared_layers": 2, "intermediate_size": 96}
    | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "lfm2|lfm2_moe": _layers("conv", _FULL, "conv") | {"block_multiple_of": 32},
    "granitemoehybrid": _layers(_LINEAR, _FULL, _LINEAR)
    | {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.7},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": HEAD},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "num_layers": 2,
        "attention_layers": ["global", "local"],
        "window_size": WINDOW,
    },
    "qwen2(_5)?_(vl|omni)_text|paddleocr_vl_text|glm(4v|_ocr)_text": _sections(2, 3, 3),
    "qwen3_(vl|vl_moe|omni_moe)_text": _sections(4, 2, 2),
    "qwen3_5(_moe)?_text": {"head_dim": 32} | _sections(2, 1, 1),
    "glm4v_moe_text|hy_v4_vl_text": _sections(2, 1, 1),
    "cosmos3_edge_text|hunyuan_vl_text": _sections(4, 2, 2),
    "ernie4_5_vl_moe_text": _sections(3, 3, 2),
    "cohere_compass_text": _layers(_SLIDING, _FULL)
    | {"rope_parameters": {_FULL: None, _SLIDING: _ROTARY | {"mrope_section": [4, 2, 2]}}},
    "ministral3|mistral4": {"rope_parameters": {"original_max_position_embeddings": WINDOW}},
    "mistral4": {"head_dim": 24, "rope_parameters": {"partial_rotary_factor": 1 / 3}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0}},
    "dory": _layers(_SLIDING, _FULL, _SLIDING)
    | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"initializer_range": 1.0},
    "dots3_note_text": _layers("indexed_attention", "indexed_attention", _SLIDING)
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "head_dim": 24}
    | {"per_layer_config": {2: {"kv_lora_rank": 16}}},
    "hrm_text": {
        "num_layers_per_stack": None,
        "embedding_scale": 4.0,
        "H_cycles": 1,
        "L_cycles": 2,
    },
    "kolibri1_1": _layers(_SLIDING, "indexed_attention", "indexed_attention")
    | {
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "index_pool_size": 16,
        "index_num_heads": 2,
    },
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": HEAD}
    | {"indexer_budget": WINDOW, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [16, 16],
        "attn_layers": ["local"] * 2,
        "num_hidden_layers": 2,
    },
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba2?": _layers(_LINEAR, "hybrid", _LINEAR, "hybrid", name="layers_block_type")
    | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD},
    "zamba2": {"num_key_value_heads": 4, "hybrid_layer_ids": [1, 3], "mamba_headdim": 32},
    "blt": {"num_hidden_layers": 2},
    "blt_local_(en|de)coder": {"hidden_size_global": WIDTH},
    "apertus1p5": {
        "image_token_offset": 256,
        "audio_token_offset": 256 + WIDTH,
        "image_token_id": 10,
        "audio_token_id": 11,
        "text_config": {"vocab_size": 256 + 2 * WIDTH},
    },
    "aria": {
        "projector_patch_to_query_dict": {16: 4},
        "max_value_projector_patch_to_query_dict": 4,
    },
    "chameleon|emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [1] * 4,
    },
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mllama_vision_model": {
        "vision_output_dim": 3 * WIDTH,
        "intermediate_layers_indices": [0, 1],
        "num_global_layers": 2,
    },
    "molmo[23]_adapter": {"vision_feature_layer": [1, 0]},
    "minicpm.*": {"insert_layer_id": 0},
    "qwen(2_5_omni|3_omni_moe)_thinker": {"vision_start_token_id": 300},
    "muse_(glimmer|spark)": {"out_hidden_size": 4 * WIDTH},
    "step3p5": {"sliding_window": WINDOW},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "(sam|got_ocr2|deepseek_ocr2_sam)_vision_model|unlimited_ocr_sam.*": {"window_size": 2},
    "(long)?t5|switch_transformers|.*encoder-decoder": {"decoder_start_token_id": 0},
    "speecht5": {"vocab_size": VOCABULARY},
    "voxtral": {"audio_token_id": 300},
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "(glmasr|voxtral)_encoder": {"intermediate_size": 4 * WIDTH},
    "switch_transformers|nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "whisper|qwen2_audio_encoder|voxtral_encoder|audioflamingo3_encoder": {
        "max_source_positions": FRAMES // 2
    },
    "whisper": {"begin_suppress_tokens": None},
    "llava_next(_video)?|llava_onevision|granite4_vision": {
        "image_grid_pinpoints": [[IMAGE, IMAGE]]
    },
}
# The parts that a default config leaves out.
_PARTS: dict[str, Fields] = {"gemma4": {"vision_config": {}}}
# How many placeholders stand for an image or a sound, where that isn't 4.
_PLACEHOLDERS = {
    "got_ocr2|step3p7|minicpmv4_[67]": 1,
    "florence2": 2,
    "unlimited_ocr": 3,
    "hy_v4_vl": 6,
    "hunyuan_vl|audioflamingo3|musicflamingo|qwen2_audio": 8,
    "granite4_vision": 10,
    "deepseek_vl|janus|(video_|vip)?llava|ovis2|paligemma": 16,
    "llava_(next|next_video|onevision)": 36,
    "deepseek_ocr2": 145,
}
# These are given only text, since their other inputs have layouts of their own.
_TEXT_ONLY = (
    "apertus1p5|chameleon|deepseek_vl_hybrid|emu3|gemma4_unified|granite_docling|inkling2"
    "|inkling2_loop|inkling_mm_model|kosmos-2.5|molmo[23]|nemotron_h_omni|ovis2_5|phi4_multimodal"
    "|fun_asr_nano|granite_speech.*|moss_transcribe_diarize|nemo_speechlm|omniasr|qwen3_asr"
    "|evolla|fuyu|t5gemma2"
)


def build(model_type: str, group: str = "causal") -> Any:
    """Returns a float model in eval mode, with the same weights each time."""
    model_class = getattr(transformers, GROUPS[group][model_type])
    config = _tiny_config(model_class.config_class)
    with torch.device("meta"):
        if (size := model_class(copy.deepcopy(config)).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"the rules leave {model_type} with {size:,} parameters")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(config).float().eval()
        _randomize(model)
    if model.can_generate():
        model.generation_config.forced_eos_token_id = None
    return model


def inputs_for(model: Any, lengths: Sequence[int], seed: int = 0, aspect: int = 1) -> Inputs:
    """Returns `generate`'s inputs for prompts with these numbers of plain tokens.

    Each prompt also has an image or a sound, if the model takes one. A decoder's prompts are padded
    on the left, and an encoder's on the right. An `aspect` widens the images of a model that takes
    grids of any size.
    """
    config, generator = model.config, torch.Generator().manual_seed(seed)
    accepted = inspect.signature(model.forward).parameters
    count = next((n for p, n in _PLACEHOLDERS.items() if re.fullmatch(p, config.model_type)), 4)
    sees = getattr(config, "vision_config", None) or model.main_input_name == "pixel_values"
    kind, make = (
        ("image", functools.partial(_images, aspect=aspect)) if sees else ("audio", _sounds)
    )
    noise = functools.partial(torch.randn, generator=generator)
    media = {} if lacks_media(model) else make(config, accepted, len(lengths), noise)
    if media and config.is_encoder_decoder and "input_ids" not in accepted:
        return media
    names = f"{kind}_token_id", f"{kind}_token_index"
    placeholder = next((id for name in names if (id := getattr(config, name, None))), None)
    inserted = [placeholder] * count * aspect if media and placeholder else []
    if inserted and (start := getattr(config, "vision_start_token_id", None)):
        inserted = [start, *inserted]
    rows = [plain_tokens(length, generator=generator).tolist() for length in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(row[:2] + inserted + row[2:]) for row in rows],
        batch_first=True,
        padding_value=-1,
        padding_side="right" if config.is_encoder_decoder else "left",
    )
    if inserted:
        for name in accepted.keys() & {"mm_token_type_ids", "token_type_ids"}:
            media[name] = ids.eq(inserted[-1]).long()
    mask, padding = ids >= 0, getattr(config.get_text_config(), "pad_token_id", None) or 0
    return media | {"input_ids": ids.where(mask, max(padding, 0)), "attention_mask": mask.long()}


def lacks_media(model: Any) -> bool:
    """Says whether the model takes an image or a sound that `inputs_for` can't make."""
    return bool(re.fullmatch(_TEXT_ONLY, model.config.model_type))


def plain_tokens(*shape: int, generator: torch.Generator) -> Tensor:
    return torch.randint(PLAIN_TOKENS.start, PLAIN_TOKENS.stop, shape, generator=generator)


def _tiny_config(config_class: Any) -> Any:
    fields = config_class(**_PARTS.get(config_class.model_type, {})).to_dict()
    return config_class.from_dict(_shrunk(fields, {}))


def _shrunk(fields: Fields, tokens: dict[int, int]) -> Fields:
    """`tokens` gathers the new ids of special tokens, on which a config's parts must agree."""

    def shrink(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrunk(value, tokens)
        if isinstance(value, list | tuple):
            return [shrink(name, item) for item in value]
        if value is None:
            return _UNSET.get(name)
        if type(value) not in (int, float):
            return value
        if re.fullmatch(_TOKEN, name) and value >= PLAIN_TOKENS.start:
            return tokens.setdefault(value, PLAIN_TOKENS.stop + len(tokens))
        if re.fullmatch(_DEPTH, name):
            return min(value, 2)
        cap = next((cap for pattern, cap in _CAPS.items() if re.fullmatch(pattern, name)), value)
        return type(value)(min(value, cap))

    result = {name: shrink(str(name), value) for name, value in fields.items()}
    result |= _kept_layers(fields, result)
    # The config's class derives this again, for the layers that are kept.
    result.pop("per_layer_config", None)
    if "kv_lora_rank" in result:
        result["num_key_value_heads"] = result["num_attention_heads"]
        if result.get("head_dim"):
            result["head_dim"] = result["qk_rope_head_dim"]
    if "is_decoder" in result and not result["is_encoder_decoder"]:
        result["is_decoder"] = True
    for pattern, changes in _EXCEPTIONS.items():
        if re.fullmatch(pattern, str(fields.get("model_type"))):
            result = _merged(result, changes)
    return result


def _kept_layers(fields: Fields, shrunk: Fields) -> Fields:
    """Keeps the first layer of each type, up to four, and a twin of the commonest if it fits."""
    name = next((n for n in ("num_hidden_layers", "depth", "num_layers") if fields.get(n)), None)
    depth = fields[name] if name else len(fields.get("layers_block_type") or [])
    if type(depth) is not int or not depth:
        return {}
    lists = {n: v for n, v in shrunk.items() if isinstance(v, list)}
    numbers = {n: v for n, v in lists.items() if re.fullmatch(_LAYER_NUMBERS, n)}
    columns = {n: v for n, v in lists.items() if len(v) == depth and n not in numbers}
    dense = fields.get("first_k_dense_replace") or fields.get("num_dense_layers") or 0
    types = [
        (i < dense, [v[i] for v in columns.values()], [i in v for v in numbers.values()])
        for i in range(depth)
    ]
    twin = max(range(depth), key=lambda i: (types.count(types[i]), i))
    kept = sorted(list(dict.fromkeys([*map(types.index, types), twin]))[:4])
    result = {n: [v[i] for i in kept] for n, v in columns.items()}
    result |= {n: [j for j, i in enumerate(kept) if i in v] for n, v in numbers.items()}
    return result | ({name: len(kept)} if name else {})


def _merged(fields: Fields, changes: Fields) -> Fields:
    result = fields | copy.deepcopy(changes)
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            result[name] = _merged(fields[name], value)
    return result


def _randomize(model: Any) -> None:
    """Makes each part matter. The usual start has even attention, idle norms and closed gates."""
    learned = "correction_bias|expert_bias|layer_scalar"
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if re.search(learned, name)]
    for name, tensor in [*model.named_parameters(), *buffers]:
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if re.search("A_log|dt_bias|dt_proj.bias", name):
            # A recurrent state then lasts for several tokens.
            tensor.normal_(-1, 0.5)
        elif tensor.squeeze().ndim < 2 or re.search(r"norm\w*\.\w+$", name):
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
        else:
            is_filter = tensor.ndim > 3 or "conv" in name
            tensor.normal_(0, (tensor[0].numel() if is_filter else tensor.shape[-1]) ** -0.5)


def _sounds(config: Any, accepted: Container[str], batch: int, noise: Noise) -> Inputs:
    """Returns a sound for each prompt, laid out as the model's processor would, if it takes one."""
    kind = config.model_type
    if re.fullmatch("moonshine.*|speecht5|speech-encoder-decoder", kind):
        return {"input_values": noise(batch, 4000)}
    if "input_features" not in accepted:
        return {}
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", config)
    mels = getattr(audio, "feature_projection_input_dim", getattr(audio, "num_mel_bins", 80))
    frames_first = re.fullmatch("speech_to_text|canary|cohere_asr|seamless.*", kind)
    features = noise(batch, FRAMES, mels) if frames_first else noise(batch, mels, FRAMES)
    masks = [name for name in ("input_features_mask", "feature_attention_mask") if name in accepted]
    return {"input_features": features} | dict.fromkeys(masks, torch.ones(batch, FRAMES).long())


def _images(config: Any, accepted: Container[str], batch: int, noise: Noise, aspect: int) -> Inputs:
    """Returns an image for each prompt, laid out as the model's processor would."""
    kind, vision, side = config.model_type, getattr(config, "vision_config", None), IMAGE // PATCH
    image, patches = (3, IMAGE, IMAGE), (side**2, 3 * PATCH**2)
    # `fields` has the values that describe one image.
    fields: Fields = {}
    shape: tuple[int, ...] = batch, *image
    if "image_grid_thw" in accepted:
        frames = getattr(vision, "temporal_patch_size", getattr(vision, "patch_temporal", 1))
        patch = (
            (3, PATCH, PATCH) if kind in ("kimi_k25", "paddleocr_vl") else (frames * patches[1],)
        )
        shape = batch * side**2 * aspect, *patch
        fields = {"image_grid_thw": (1, side, side * aspect)}
        if "image_merge_sizes" in accepted:
            fields["image_merge_sizes"] = 2
    elif "image_position_ids" in accepted:
        places = [(x, y) for y in range(side) for x in range(side)]
        shape, fields = (batch, *patches), {"image_position_ids": places}
    elif "spatial_shapes" in accepted:
        shape = batch, *patches
        fields = {"spatial_shapes": (side, side), "pixel_attention_mask": [1] * side**2}
    elif "target_sizes" in accepted:
        shape, fields = (1, 3, PATCH, batch * side * IMAGE), {"target_sizes": (side, side)}
    elif "qformer_input_ids" in accepted:
        fields = {"qformer_input_ids": (5, 6, 7)}
    elif hasattr(config, "image_grid_pinpoints"):
        shape, fields = (batch, 2, *image), {"image_sizes": (IMAGE, IMAGE)}
    elif getattr(vision, "model_type", None) == "pixtral":
        fields = {"image_sizes": (IMAGE, IMAGE)}
    elif kind == "mllama":
        shape = batch, 1, 4, *image
        fields = {"aspect_ratio_ids": [6], "aspect_ratio_mask": [[1] * 4]}
    elif kind in ("idefics2", "idefics3", "smolvlm"):
        shape = batch, 1, *image
    pixels = {"pixel_values_images" if kind == "video_llava" else "pixel_values": noise(shape)}
    return pixels | {name: torch.tensor([value] * batch) for name, value in fields.items()}
