"""The models whose files each release has stored. Pickles name them, so they must not change."""

import torch
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights

STATIC = Recipe(Weights("int4", 32), Activations(static="minmax"))
RECIPES = {"int8": "int8", "int4": "int4", "nvfp4": "nvfp4", "static": STATIC}
PRESETS = ["int8", "int8-static", "int5", "int4", "int2", "w4a16", "fp8", "nf4"]
PRESETS += ["mxfp8", "mxfp4", "nvfp4"]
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


class Scaled(nn.Embedding):
    """A thin wrapper, which keeps its class when it is quantized."""

    def forward(self, tokens):
        return 2 * super().forward(tokens)


class Extended(nn.Module):
    """Has every kind of layer that release 2 added, and the parents that it adjusts."""

    def __init__(self):
        super().__init__()
        self.scaled = Scaled(10, 32)
        self.bag = nn.EmbeddingBag(10, 32, mode="max", padding_idx=1)
        self.lstm = nn.LSTM(32, 32, proj_size=16, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(32, 8, batch_first=True)
        self.rnn = nn.RNN(8, 8, nonlinearity="relu", batch_first=True)
        self.cells = nn.ModuleList(cell(8, 8) for cell in (nn.RNNCell, nn.GRUCell, nn.LSTMCell))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 1))
        self.widen = nn.ConvTranspose1d(8, 8, 2, groups=2)
        self.image = nn.Sequential(nn.Conv2d(8, 8, (1, 8)), nn.ConvTranspose2d(8, 8, (2, 1)))
        self.volume = nn.Sequential(nn.Conv3d(8, 8, (1, 2, 1)), nn.ConvTranspose3d(8, 8, 1))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
        self.bare = nn.Sequential(nn.Linear(8, 10, bias=False))

    def forward(self, tokens):
        x = self.scaled(tokens) + self.bag(tokens)[:, None]
        x = self.rnn(self.gru(self.lstm(x)[0])[0])[0]
        last = x[:, -1]
        x = x + (self.cells[0](last) + self.cells[1](last) + self.cells[2](last)[0])[:, None]
        line = self.widen(self.normed(x.transpose(1, 2)))
        summary = self.volume(self.image(line[:, :, None])[:, :, None]).flatten(1)
        return self.bare(self.encoder(x + line.transpose(1, 2)[:, 1:]) + summary[:, None])


class Ops(nn.Module):
    """Calls the public ops that no layer does, so that an exported program holds their leaves."""

    def forward(self, tokens):
        ops = torch.ops.torchq
        x = (tokens[..., None] * torch.arange(32)).float().sin()
        scale, low, high = torch.tensor(0.02), torch.tensor(-1.0), torch.tensor(1.0)
        codes = ops.quantize(x, scale)
        chosen, chosen_scale, _ = ops.quantize_dynamic(x)
        results = [
            ops.dequantize(ops.requantize(codes, scale, None, 2 * scale), 2 * scale),
            ops.dequantize(chosen, chosen_scale),
            ops.fake_quantize(x, scale),
            ops.fake_quantize_offset(x, scale, low, "uint8"),
            ops.fake_quantize_blocks(x, "mxfp4"),
            ops.dequantize_range(*ops.quantize_range(x, low, high)),
        ]
        return torch.stack(results)


def tokens():
    return (torch.arange(4 * 7) * 3 % 10).view(4, 7)


def quantized(name):
    batches = [tokens()] if name == "static" else None
    return torchq.quantize_model(Assorted().eval(), RECIPES[name], calibration=batches)


def extended(stage, name):
    if stage == "prepared":
        # Training keeps a weight norm, and torch can't pickle one.
        model = Extended()
        model.normed = nn.Conv1d(8, 8, 1)
        return torchq.prepare_qat(model, name)
    batches = [tokens()] if name == "int8-static" else None
    return torchq.quantize_model(Extended().eval(), name, calibration=batches)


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
