"""The settings that only one family has, from GGUF's keys to a config's attributes and back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchq._storage.formats.gguf.metadata import Metadata

Fields = dict[str, Any]
# Each tensor's shape, by its name in the file.
Shapes = Mapping[str, tuple[int, ...]]
POOLINGS = None, "mean", "cls", "lasttoken"
_SHARED_HEADS, _WINDOWS = "attention.head_count_kv", "attention.sliding_window_pattern"
_FULL, _SLIDING = "full_attention", "sliding_attention"


def head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def is_attention(layer_type: str) -> bool:
    return layer_type in (_FULL, _SLIDING, "attention")


def recurrent_blocks(config: Any) -> list[int]:
    kinds = getattr(config, "layer_types", None) or ()
    return [n for n, kind in enumerate(kinds) if not is_attention(kind)]


class Settings:
    """A family that has none of its own.

    Attributes:
        by_effect: A pattern for the attributes that may come back otherwise, since the keys hold
            their effect, or they have none.
        has_usual_heads, has_usual_rotation: If not, `read` and `written` deal with those.
        factor_names: The rotary tensors that `rotation` then reads.
        has_unlike_blocks: Whether its config may give some blocks settings of their own.
    """

    by_effect = ""
    has_usual_heads = has_usual_rotation = True
    factor_names: tuple[str, ...] = ()
    has_unlike_blocks = False

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        """Returns more arguments for the config, given those that have been read."""
        return {}

    def written(self, decoder: Any) -> Fields:
        """Returns more keys, or other values for them."""
        return {}

    def rotation(self, metadata: Metadata, fields: Fields, factors: Mapping[str, Tensor]) -> Fields:
        if factors:
            raise ValueError(f"it has {min(factors)!r}, which its family lacks")
        return {}

    def rotary_factors(self, config: Any) -> dict[str, Tensor]:
        return {}

    def beside_tower(self, tower: Any) -> Fields:
        """Returns more keys, for a model whose vision tower is written too."""
        return {}

    def gains(self, config: Any, returned: Any) -> dict[str, float]:
        """Returns factors that make up for a fixed setting, by the ends of parameters' names."""
        return {}


class _Hybrid(Settings):
    """Its other blocks have a count of 0 key-value heads."""

    other_kind = ""
    has_usual_heads = False

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        counts = metadata.by_block(_SHARED_HEADS, least=0)
        heads, shared = fields["num_attention_heads"], max(counts) or 1
        if not set(counts) <= {0, shared} or heads % shared:
            raise ValueError(f"its {_SHARED_HEADS} is {counts!r:.80}, for {heads} heads")
        width = fields["hidden_size"] // heads
        metadata.choice("attention.key_length", width)
        metadata.choice("attention.value_length", width)
        kinds = [_FULL if count else self.other_kind for count in counts]
        return {"num_key_value_heads": shared, "head_dim": width, "layer_types": kinds}

    def written(self, decoder: Any) -> Fields:
        config = decoder.config
        counts = [config.num_key_value_heads * is_attention(kind) for kind in config.layer_types]
        widths = dict.fromkeys(("attention.key_length", "attention.value_length"), head_dim(config))
        return widths | {_SHARED_HEADS: counts}


class Lfm2(_Hybrid):
    other_kind, by_effect = "conv", "block_.*|intermediate_size|full_attn_idxs"

    def written(self, decoder: Any) -> Fields:
        width = decoder.layers[0].feed_forward.w1.out_features
        return super().written(decoder) | {"feed_forward_length": width}


class Granite(Settings):
    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        # llama.cpp takes this to say whether there is any rotation.
        metadata.choice("rope.scaling.finetuned", True)
        # Granite 4's models of attention alone have these too.
        metadata.skip(["ssm."])
        return {}


class GraniteHybrid(_Hybrid):
    other_kind = "linear_attention"
    by_effect = "mamba_chunk_size|position_embedding_type|intermediate_size|num_experts_per_tok"

    @staticmethod
    def fits(metadata: Metadata) -> bool:
        """Its files have Mamba's keys, even where no block uses them."""
        return bool(metadata.take("ssm.conv_kernel", 0))

    @staticmethod
    def fits_without_rotation(metadata: Metadata) -> bool:
        """With rotation, a dense one is an older Granite."""
        rotates = metadata.take("rope.scaling.finetuned", True)
        return GraniteHybrid.fits(metadata) and rotates is False

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        experts, width = (
            metadata.integer("expert_count", 0),
            metadata.integer("feed_forward_length"),
        )
        inner = metadata.choice("ssm.inner_size", 2 * fields["hidden_size"])
        shared = metadata.integer("expert_shared_feed_forward_length") if experts else width
        rotates = metadata.choice("rope.scaling.finetuned", True, False)
        return super().read(metadata, fields, shapes) | {
            "num_local_experts": experts,
            "num_experts_per_tok": metadata.integer("expert_used_count", 0),
            "intermediate_size": width,
            "shared_intermediate_size": shared,
            "mamba_d_head": inner // fields["mamba_n_heads"],
            "position_embedding_type": "rope" if rotates else "nope",
        }

    def written(self, decoder: Any) -> Fields:
        config = decoder.config
        shared, experts = config.shared_intermediate_size, config.num_local_experts
        return super().written(decoder) | {
            "ssm.inner_size": config.mamba_expand * config.hidden_size,
            "feed_forward_length": config.intermediate_size if experts else shared,
            "expert_count": experts,
            "expert_used_count": config.num_experts_per_tok if experts else 0,
            "expert_shared_feed_forward_length": shared,
            "rope.scaling.finetuned": config.position_embedding_type == "rope",
        }


class SmolLm3(Settings):
    by_effect = "no_rope_layer_interval"


class Mistral3(Settings):
    """Its queries grow at each multiple of the original context."""

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        length = metadata.integer("rope.scaling.original_context_length", 0)
        return {
            "rope_parameters": {
                "llama_4_scaling_beta": metadata.real("attention.temperature_scale", 0),
                "original_max_position_embeddings": length or fields["max_position_embeddings"],
            }
        }

    def written(self, decoder: Any) -> Fields:
        own = decoder.config.rope_parameters
        return {
            "attention.temperature_scale": float(own["llama_4_scaling_beta"]),
            "rope.scaling.original_context_length": own["original_max_position_embeddings"],
        }


class Qwen3Vl(Settings):
    """Its rotary frequencies take turns among an image's time, height and width."""

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        metadata.integer("n_deepstack_layers", 0)
        self._sections(metadata)
        return {}

    def written(self, decoder: Any) -> Fields:
        return {"rope.dimension_sections": [*decoder.rotary_emb.mrope_section, 0][:4]}

    def beside_tower(self, tower: Any) -> Fields:
        taps = getattr(tower, "deepstack_visual_indexes", ())
        return {"n_deepstack_layers": len(taps)} if taps else {}

    def _sections(self, metadata: Metadata) -> list[int]:
        found = metadata.take("rope.dimension_sections")
        is_list = type(found) is list and len(found) == 4
        if not is_list or not all(type(n) is int and 0 <= n < 1 << 20 for n in found):
            raise ValueError(f"its rope.dimension_sections is {found!r:.80}, not four counts")
        return list(found[:3])


class Qwen35(Qwen3Vl):
    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        count, period = fields["num_hidden_layers"], metadata.integer("full_attention_interval", 4)
        usual = [int((n + 1) % period != 0) for n in range(count)]
        recurs = metadata.by_block("attention.recurrent_layers", usual, least=0)
        width, heads = fields["linear_key_head_dim"], fields["linear_num_value_heads"]
        metadata.choice("ssm.inner_size", width * heads)
        if heads % fields["linear_num_key_heads"]:
            raise ValueError(f"its ssm.group_count doesn't divide its {heads} heads")
        # The converter gives a mixture this key too.
        metadata.integer("feed_forward_length", 0)
        return {
            "layer_types": ["linear_attention" if each else _FULL for each in recurs],
            "linear_value_head_dim": width,
            "rope_parameters": {"mrope_section": self._sections(metadata)},
        }

    def written(self, decoder: Any) -> Fields:
        config = decoder.config
        return super().written(decoder) | {
            "full_attention_interval": [*config.layer_types, _FULL].index(_FULL) + 1,
            "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        }


class Gemma2(Settings):
    # llama.cpp knows the largest model, which scales its attention otherwise, by its depth.
    largest = 46
    caps: tuple[tuple[str, float], ...] = (
        ("attn_logit_softcapping", 50.0),
        ("final_logit_softcapping", 30.0),
    )

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        even_share = fields["hidden_size"] // fields["num_attention_heads"]
        is_largest = fields["num_hidden_layers"] == self.largest
        caps = {name: metadata.real(name, usual) or None for name, usual in self.caps}
        return caps | {"query_pre_attn_scalar": even_share if is_largest else fields["head_dim"]}

    def written(self, decoder: Any) -> Fields:
        caps = {name: getattr(decoder.config, name) for name, _ in self.caps}
        return {name: float(cap) for name, cap in caps.items() if cap}


class Gemma3(Gemma2):
    largest, caps = 62, (("final_logit_softcapping", 0),)
    by_effect = "query_pre_attn_scalar"

    def gains(self, config: Any, returned: Any) -> dict[str, float]:
        ratio = returned.query_pre_attn_scalar / config.query_pre_attn_scalar
        return {"q_norm.weight": ratio**0.5}


class Gemma4(Settings):
    """Its two kinds of block differ in their heads, and its last may reuse keys and values."""

    by_effect = (
        "num_key_value_heads|use_bidirectional_attention|use_double_wide_mlp"
        "|vocab_size_per_layer_input|num_experts|top_k_experts|moe_intermediate_size"
    )
    has_usual_heads = has_usual_rotation = False
    _FACTORS, _STILL = "rope_freqs.weight", 1e30
    factor_names, has_unlike_blocks = (_FACTORS,), True

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        count, slides = fields["num_hidden_layers"], metadata.by_block(_WINDOWS, least=0)
        kinds = [_SLIDING if each else _FULL for each in slides]
        own = count - metadata.integer("attention.shared_kv_layers", 0)
        # llama.cpp shares those of the last two blocks that have their own.
        is_shared_so = own == count or kinds[max(own - 2, 0) : max(own, 0)] == [_SLIDING, _FULL]
        if kinds[-1] != _FULL or not is_shared_so:
            raise ValueError(f"its {_WINDOWS} doesn't suit its last block or its shared ones")
        widths = metadata.by_block("feed_forward_length")
        heads = metadata.by_block(_SHARED_HEADS)
        if any(fields["num_attention_heads"] % each for each in heads):
            raise ValueError(f"its {_SHARED_HEADS} doesn't divide its heads")
        by_kind = {_FULL: self._width(metadata, ""), _SLIDING: self._width(metadata, "_swa")}
        experts = metadata.integer("expert_count", 0)
        first_full = kinds.index(_FULL)
        found = {
            "layer_types": kinds,
            "sliding_window": metadata.integer("attention.sliding_window"),
            "num_kv_shared_layers": count - own,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "head_dim": by_kind[_SLIDING],
            "global_head_dim": by_kind[_FULL],
            "num_key_value_heads": heads[0],
            "num_global_key_value_heads": heads[first_full],
            "attention_k_eq_v": not any(
                f"blk.{first_full}.attn_{name}.weight" in shapes for name in ("v", "qkv")
            ),
            "hidden_size_per_layer_input": metadata.integer("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": fields["vocab_size"],
            "final_logit_softcapping": metadata.real("final_logit_softcapping", 0) or None,
            "enable_moe_block": bool(experts),
            "num_experts": experts or None,
            "top_k_experts": metadata.integer("expert_used_count", 0) or None,
            "moe_intermediate_size": metadata.integer("expert_feed_forward_length", 0) or None,
        }
        return found

    def _width(self, metadata: Metadata, ending: str) -> int:
        width = metadata.integer(f"attention.key_length{ending}")
        metadata.choice(f"attention.value_length{ending}", width)
        metadata.choice(f"rope.dimension_count{ending}", width)
        return width

    def rotation(self, metadata: Metadata, fields: Fields, factors: Mapping[str, Tensor]) -> Fields:
        each = factors.get(self._FACTORS, torch.ones(0))
        turning, pairs = int((each == 1).sum()), fields["global_head_dim"] // 2
        if len(each) != pairs or not (each[turning:] >= 1e20).all():
            raise ValueError(f"its {self._FACTORS} doesn't turn the first channels and no others")
        full = {"rope_type": "proportional", "partial_rotary_factor": turning / pairs}
        bases = (metadata.real(f"rope.freq_base{end}", 10_000, least=2) for end in ("", "_swa"))
        kinds = zip((_FULL, _SLIDING), (full, {"rope_type": "default"}), bases, strict=True)
        return {"rope_parameters": {kind: own | {"rope_theta": base} for kind, own, base in kinds}}

    def rotary_factors(self, config: Any) -> dict[str, Tensor]:
        share = config.rope_parameters[_FULL].get("partial_rotary_factor", 1)
        width = config.per_layer_config[-1].head_dim
        factors = torch.ones(width // 2, dtype=torch.float32, device="cpu")
        factors[int(share * width // 2) :] = self._STILL
        return {self._FACTORS: factors}

    def written(self, decoder: Any) -> Fields:
        config, blocks = decoder.config, decoder.config.per_layer_config
        if config.use_bidirectional_attention == "all":
            raise ValueError("its attention is not causal")
        count, bases = config.num_hidden_layers, config.rope_parameters
        found = {
            _WINDOWS: [kind == _SLIDING for kind in config.layer_types],
            _SHARED_HEADS: [blocks[n].num_key_value_heads for n in range(count)],
            "feed_forward_length": [layer.mlp.intermediate_size for layer in decoder.layers],
            "attention.sliding_window": config.sliding_window,
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
            "final_logit_softcapping": float(config.final_logit_softcapping or 0),
            "rope.freq_base": float(bases[_FULL]["rope_theta"]),
            "rope.freq_base_swa": float(bases[_SLIDING]["rope_theta"]),
        }
        for ending, width in (("", blocks[-1].head_dim), ("_swa", blocks[0].head_dim)):
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                found[key + ending] = width
        if config.enable_moe_block:
            found["expert_count"] = config.num_experts
            found["expert_used_count"] = config.top_k_experts
            found["expert_feed_forward_length"] = config.moe_intermediate_size
        return found


class DeepSeek2(Settings):
    """Its heads share one latent vector. llama.cpp's cache holds that, as one wide head."""

    # transformers ignores these for this model.
    by_effect = "n_group|topk_group|norm_topk_prob"
    has_usual_heads = False
    gating = 0, 1

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        rotated, rank = fields["qk_rope_head_dim"], fields["kv_lora_rank"]
        heads, ending = fields["num_attention_heads"], ""
        if metadata.integer("attention.key_length_mla", 0):
            metadata.choice("attention.key_length", rank + rotated)
            metadata.choice("attention.value_length", rank)
            ending = "_mla"
        metadata.choice(_SHARED_HEADS, 1 if ending else heads)
        metadata.choice("expert_gating_func", *self.gating)
        if (width := metadata.integer(f"attention.key_length{ending}")) <= rotated:
            raise ValueError(f"it rotates {rotated} channels of a head's {width}")
        # llama.cpp knows the models whose queries have no latent vector by their depth.
        rank = metadata.integer("attention.q_lora_rank", 0) * (
            fields["num_hidden_layers"] not in (26, 27)
        )
        return self._routing(metadata) | {
            "num_key_value_heads": heads,
            "head_dim": rotated,
            "qk_nope_head_dim": width - rotated,
            "v_head_dim": metadata.integer(f"attention.value_length{ending}"),
            "q_lora_rank": rank or None,
            "first_k_dense_replace": metadata.integer("leading_dense_block_count", 0),
            "n_shared_experts": metadata.integer("expert_shared_count"),
            "routed_scaling_factor": metadata.real("expert_weights_scale", 0) or 1.0,
        }

    def _routing(self, metadata: Metadata) -> Fields:
        metadata.choice("expert_weights_norm", False)
        return {}

    def written(self, decoder: Any) -> Fields:
        config = decoder.config
        return {
            _SHARED_HEADS: 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "leading_dense_block_count": config.first_k_dense_replace,
            "expert_shared_count": config.n_shared_experts,
            "expert_weights_scale": float(config.routed_scaling_factor),
            "expert_gating_func": self.gating[-1],
        }


class DeepSeek3(DeepSeek2):
    by_effect, gating = "num_mtp_layers|num_nextn_predict_layers", (2, 2)

    @staticmethod
    def fits(metadata: Metadata) -> bool:
        return bool(metadata.take("expert_gating_func", 0) == 2)

    def _routing(self, metadata: Metadata) -> Fields:
        groups = metadata.integer("expert_group_count", 0) or 1
        used = metadata.integer("expert_group_used_count", 0) or 1
        if (
            used > groups
            or (experts := metadata.integer("expert_count")) % groups
            or experts < 2 * groups
        ):
            raise ValueError(f"it uses {used} of {groups} groups, which its experts can't make up")
        normalizes = metadata.choice("expert_weights_norm", False, True)
        return {"n_group": groups, "topk_group": used, "norm_topk_prob": normalizes}

    def written(self, decoder: Any) -> Fields:
        return super().written(decoder) | {
            "expert_group_count": decoder.config.n_group,
            "expert_group_used_count": decoder.config.topk_group,
            "expert_weights_norm": bool(decoder.config.norm_topk_prob),
        }


class Olmo(Settings):
    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        metadata.choice("attention.layer_norm_epsilon", 1e-5)
        return {"clip_qkv": metadata.real("attention.clamp_kqv", 0) or None}

    def written(self, decoder: Any) -> Fields:
        clip = float(decoder.config.clip_qkv or 0)
        return {"attention.layer_norm_epsilon": 1e-5, "attention.clamp_kqv": clip}


class _LearnedPositions(Settings):
    has_usual_heads = has_usual_rotation = False

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        hidden, heads = fields["hidden_size"], fields["num_attention_heads"]
        if hidden % heads:
            raise ValueError(f"its {heads} heads don't divide its width of {hidden}")
        metadata.choice(_SHARED_HEADS, heads)
        metadata.choice("attention.key_length", hidden // heads)
        metadata.choice("attention.value_length", hidden // heads)
        return {}


class Gpt2(_LearnedPositions):
    by_effect = "n_inner|summary_.*|reorder_and_upcast_attn"

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        width = metadata.integer("feed_forward_length")
        return super().read(metadata, fields, shapes) | {"n_inner": width}

    def written(self, decoder: Any) -> Fields:
        return {"feed_forward_length": decoder.config.n_inner or 4 * decoder.config.hidden_size}


class Bert(_LearnedPositions):
    """The config's `pooling` is our own attribute, with sentence-transformers' name for it."""

    def read(self, metadata: Metadata, fields: Fields, shapes: Shapes) -> Fields:
        # Without this key, llama.cpp would hide the later tokens.
        if metadata.choice("attention.causal", True, False):
            raise ValueError("its attention.causal is not false, as an encoder's must be")
        return super().read(metadata, fields, shapes) | {
            "type_vocab_size": metadata.integer("tokenizer.ggml.token_type_count"),
            "pooling": POOLINGS[metadata.choice("pooling_type", *range(len(POOLINGS)))],
        }

    def written(self, decoder: Any) -> Fields:
        return {
            "attention.causal": False,
            "tokenizer.ggml.token_type_count": decoder.config.type_vocab_size,
        }
