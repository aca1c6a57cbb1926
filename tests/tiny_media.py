"""Tiny models of images and sounds, each with its processor."""

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 8, "max_position_embeddings": 128, "bos_token_id": 1}
TEXT |= {"eos_token_id": 2, "pad_token_id": 0}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
PIXELS = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
TEMPLATE = (
    "{% for m in messages %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }} {% endfor %}{% endfor %}"
)


def tokenizer():
    words = ["?", "<s>", "</s>", "a", "red", "square", "tea", "<image>"]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens={"image_token": "<image>"}
    )


def llava(template=TEMPLATE):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT),
        image_token_index=7,
        vision_feature_layer=-1,
    )
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(**PIXELS),
        tokenizer(),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    return hf.LlavaForConditionalGeneration(config), processor


def clip():
    model = hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=32))
    return model, hf.CLIPProcessor(hf.CLIPImageProcessorPil(**PIXELS), tokenizer())


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{k}": n for part in ("encoder", "decoder") for k, n in sizes.items()}
    ids = {name: n for name, n in TEXT.items() if "token" in name} | {"decoder_start_token_id": 1}
    config = hf.WhisperConfig(vocab_size=8, d_model=32, max_source_positions=50, **sizes, **ids)
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer())
    return hf.WhisperForConditionalGeneration(config), processor


def resnet():
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[32], depths=[1], layer_type="basic")
    return hf.ResNetModel(config), hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
