"""The models whose files each release has stored. Pickles name them, so they must not change."""

import torch
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights

STATIC = Recipe(Weights("int4", 32), Activations(static="minmax"))
RECIPES = {"int8": "int8", "int4": "int4", "nvfp4": "nvfp4", "static": STATIC}
TEXT = {"vocab_size": 16, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
PRETRAINED = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 8} | TEXT),
    # Release 1 leaves its experts floating.
    "mixtral": ("MixtralForCausalLM", SIZES | TEXT | EXPERTS),
    # It has no parameter left once it is quantized.
    "olmo": ("OlmoForCausalLM", SIZES | TEXT | {"tie_word_embeddings": True}),
}


class Assorted(nn.Module):
    """Has every kind of layer that release 1 quantizes, and some that it leaves floating."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 16)
        self.bag = nn.EmbeddingBag(10, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.recurrent = nn.GRU(16, 8, batch_first=True)
        self.widen = nn.ConvTranspose1d(8, 16, 1)
        self.line = nn.Conv1d(16, 16, 5, padding=2)
        self.image = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.narrow = nn.Linear(32, 16)
        self.head = nn.Linear(16, 10, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens) + self.bag(tokens)[:, None]
        x = x + self.attention(x, x, x, need_weights=False)[0]
        x = self.line(self.widen(self.recurrent(x)[0].transpose(1, 2)))
        x = self.image(x.unflatten(1, (2, -1))).flatten(1, 2).transpose(1, 2)
        return self.head(self.narrow(x))


def tokens():
    return (torch.arange(4 * 7) * 3 % 10).view(4, 7)


def quantized(name):
    batches = [tokens()] if name == "static" else None
    return torchq.quantize_model(Assorted().eval(), RECIPES[name], calibration=batches)


def prepared(name):
    return torchq.prepare_qat(Assorted(), RECIPES[name], input_scales="learned")


def classifier(folder):
    from transformers import AutoModelForSequenceClassification

    from torchq.transformers import TorchQConfig

    options = {"num_labels": 3, "quantization_config": TorchQConfig("int4")}
    return AutoModelForSequenceClassification.from_pretrained(folder, **options)


def adapted(case):
    """Builds a model with adapters, some of whose layers release 1 changed and today's don't."""
    import peft

    config = peft.LoraConfig(target_modules=["line", "narrow"], init_lora_weights=False)
    if case == "copy":
        config = peft.LoraConfig(target_modules=["head"], modules_to_save=["narrow"])
        return peft.get_peft_model(torchq.quantize_model(Assorted(), "int4"), config).eval()
    change = torchq.prepare_qat if case == "prepared" else torchq.quantize_model
    return change(peft.get_peft_model(Assorted(), config), "int4").eval()
