"""A damaged file either loads or gets a clear error. TORCHQ_FUZZ_CASES asks for more cases."""

import json
import os
import random
import struct

import gguf
import pytest
import torch
from gguf_families import build
from safetensors.torch import load_file, save_file
from tiny_decoders import text
from tiny_gguf import build as build_older
from tiny_gguf import edited, written

import torchq
from torchq._integrations.transformers.load import tokenizer_of
from torchq._storage.formats.gguf import reading
from torchq.transformers import export, load

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = int(os.environ.get("TORCHQ_FUZZ_CASES", "12"))
VALUES = [
    None,
    0,
    1,
    2,
    3,
    7,
    64,
    4096,
    -1,
    0.5,
    1e30,
    True,
    "",
    "a",
    [0],
    [1, 2],
    [1] * 4,
    [0.5] * 4,
    ["a"] * 4,
]
FAMILIES = "gemma4_moe", "mistral3", "olmo3", "gpt2", "lfm2", "granite4", "deepseek3", "qwen3_5_moe"


@torch.no_grad()
def use(path, case, *, runs=True):
    try:
        if runs:
            load(path)(text(1, 1))
        else:
            reading.read([path])
        if path.is_file():
            tokenizer_of(path)
    except ValueError as error:
        assert str(error).startswith("torchq: ") and str(error).isprintable(), case
    except Exception as error:
        raise AssertionError(case) from error


@pytest.mark.parametrize("family", FAMILIES)
def test_any_value_for_a_key_of_a_gguf_file(family, tmp_path):
    path, draws = written(build(family), tmp_path), random.Random(family)
    keys = [
        key for key in gguf.GGUFReader(path).fields if not key.startswith(("GGUF", "general.arch"))
    ]
    for _ in range(CASES // 2):
        change = {draws.choice(keys): draws.choice(VALUES)}
        use(edited(path, change), change)


def test_any_bytes_in_a_gguf_files_header(tmp_path):
    model = torchq.quantize_model(build_older("mixtral", num_hidden_layers=1), "int4")
    data, draws = written(model, tmp_path).read_bytes(), random.Random(0)
    # The settings lie before the vocabulary, and the list of tensors after it.
    listed = data.index(b"token_embd.weight")
    places = [*range(data.index(b"tokenizer.ggml.tokens") + 60), *range(listed - 600, listed + 700)]
    for _ in range(20 * CASES):
        place, new = (
            draws.choice(places),
            draws.choice(
                [draws.randbytes(1), struct.pack("<i", draws.choice([0, 1, -1, 12, 1 << 20]))]
            ),
        )
        (path := tmp_path / "damaged.gguf").write_bytes(
            data[:place] + new + data[place + len(new) :]
        )
        use(path, (place, new), runs=False)


def test_any_shape_or_setting_in_a_compressed_tensors_folder(tmp_path):
    model = build_older("mistral", hidden_size=192, num_hidden_layers=1)
    export(
        torchq.quantize_model(model, "w4a16", skip=["*.embed_tokens", "lm_head"]),
        tmp_path,
        "compressed-tensors",
    )
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    tensors, settings, draws = (
        {k: x.clone() for k, x in load_file(weights).items()},
        config.read_text(),
        random.Random(0),
    )
    changes = (
        torch.flatten,
        torch.Tensor.double,
        torch.Tensor.long,
        torch.neg,
        torch.zeros_like,
        lambda x: x[:1],
        lambda x: x[None],
        lambda x: x[:0],
    )
    for _ in range(2 * CASES):
        own, damaged = json.loads(settings), dict(tensors)
        if draws.random() < 0.5:
            case = name, change = (
                draws.choice([n for n in tensors if "proj" in n]),
                draws.choice(changes),
            )
            damaged[name] = change(tensors[name]).contiguous()
        else:
            holder = own["quantization_config"]
            while (
                isinstance(holder[key := draws.choice(list(holder))], dict) and draws.random() < 0.9
            ):
                holder = holder[key]
            holder[key] = draws.choice(VALUES)
            case = key, holder[key]
        weights.unlink()
        save_file(damaged, weights)
        config.write_text(json.dumps(own))
        use(tmp_path, case)
