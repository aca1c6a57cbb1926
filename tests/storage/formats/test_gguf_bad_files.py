"""GGUF files that are damaged, out of range or past a limit get an error that names the cause."""

import json
import math
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from other_tools import llama_cpp, needs_llama_cpp
from tiny_gguf import build, edited, written

import torchq
from torchq.transformers import load


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    model = torchq.quantize_model(build("mistral"), "int4")
    return written(model, tmp_path_factory.mktemp("sound"))


def patched(data, key, skip, letter, value):
    place = data.index(key.encode()) + len(key) + skip
    return data[:place] + struct.pack(f"<{letter}", value) + data[place + struct.calcsize(letter) :]


DAMAGE = {
    "is not a GGUF file": lambda data: b"version https://git-lfs.github.com/spec/v1",
    "runs past its end": lambda data: data[:3000],
    "ends 100 bytes before": lambda data: data[:-100],
    "header runs": lambda data: patched(data, "ggml.token_type", 8, "Q", 1 << 21),
    "'llama.block_count' is given twice": lambda data: data.replace(
        b"general.file_type", b"llama.block_count"
    ),
    r"is \[64, 96\] in the file.*\[128, 96\]": lambda data: patched(
        data, "forward_length", 4, "I", 128
    ),
    "does not start where": lambda data: patched(data, "token_embd.weight", 12, "Q", 60),
    "its architecture is 'mamba'": lambda data: data.replace(b"llama", b"mamba"),
    "has no 'context_length'": lambda data: data.replace(b"context_length", b"kontext_length"),
    "which a LlamaModel lacks": lambda data: data.replace(b"1.ffn_norm", b"7.ffn_norm"),
    "lacks 9 of its weights": lambda data: patched(data, "block_count", 4, "I", 3),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_gets_an_error_that_names_the_cause(message, sound, tmp_path):
    (path := tmp_path / "damaged.gguf").write_bytes(DAMAGE[message](sound.read_bytes()))
    with pytest.raises(ValueError, match=f"^torchq: .*({message})"):
        load(path)


OUT_OF_RANGE = [
    ({".rope.freq_base": 0.0}, "rope.freq_base is 0.0, not a number from 2"),
    ({".rope.freq_base": math.nan}, "rope.freq_base is nan"),
    ({".rope.freq_base": "high"}, "rope.freq_base is 'high'"),
    ({".rope.scaling.factor": -2.0}, "rope.scaling.factor is -2.0"),
    ({".rope.scaling.attn_factor": math.inf}, "attn_factor is inf"),
    ({".rope.scaling.type": "cubic"}, "rope.scaling.type is 'cubic', and must be"),
    ({".rope.dimension_count": 32}, "rotates 32 channels of a head's 64"),
    ({".attention.layer_norm_rms_epsilon": math.inf}, "epsilon is inf"),
    ({".attention.head_count_kv": 2}, "2 key-value heads don't divide its 3 heads"),
    ({".attention.head_count": 5}, r"hidden size \(96\) is not a multiple"),
    ({".attention.head_count": 5, ".attention.key_length": None}, "5 heads don't divide"),
    ({".attention.head_count": [3, 6]}, r"head_count is \[3, 6\], not an integer"),
    ({".attention.head_count": [3] * 3}, "head_count has 3 entries, for 2 blocks"),
    ({".attention.value_length": 32}, "value_length is 32, and must be 64"),
    ({".block_count": True}, "block_count is True"),
    ({".context_length": 0}, "context_length is 0"),
    ({".expert_count": 2, ".expert_used_count": 3}, "uses 3 of its 2 experts"),
    ({".vocab_size": 700}, "vocab_size is 700, and must be 608"),
    ({"tokenizer.ggml.tokens": ["a", "b"]}, "not a list of 608 tokens"),
    ({"tokenizer.ggml.eos_token_id": 608}, "eos token is 608"),
    ({"general.sampling.top_p": 7.0}, "top_p is 7.0"),
    ({"general.type": "adapter"}, "general.type is 'adapter'"),
    ({"split.count": 2}, "split.no is 0 of 2 parts"),
]


@pytest.mark.parametrize(("changes", "message"), OUT_OF_RANGE)
def test_a_setting_that_is_out_of_range_is_refused(changes, message, sound):
    with pytest.raises(ValueError, match=f"^torchq: .*{message}"):
        load(edited(sound, changes))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"rope_freqs.weight": [0.0] * 32}, "not 32 positive and finite factors"),
        ({"rope_freqs.weight": [1.0] * 31}, "not 32 positive and finite factors"),
        ({"rope_factors_long.weight": [1.0] * 32}, "not one set or a pair"),
        ({"blk.1.attn_q.bias": [1.0] * 192}, "'blk.1.attn_q.bias', which a LlamaModel lacks"),
        ({"blk.0.attn_norm.bias": [1.0] * 96}, "'blk.0.attn_norm.bias', which a LlamaModel lacks"),
        ({"blk.0.ffn_up.scale": [2.0]}, "'blk.0.ffn_up.scale', which a LlamaModel lacks"),
        ({"blk.1.attn_v.weight": None}, "lacks 1 of its weights, such as 'blk.1.attn_v.weight'"),
        ({"token_embd.weight": None}, "has no 'token_embd.weight'"),
    ],
)
def test_every_tensor_is_accounted_for(tensors, message, sound):
    with pytest.raises(ValueError, match=f"^torchq: .*{message}"):
        load(edited(sound, tensors=tensors))


ESCAPE = "\x1b]0;title\x07"


@pytest.mark.parametrize(
    "changes",
    [
        {"settings": {"general.architecture": ESCAPE}},
        {"settings": {f".{ESCAPE}": ESCAPE}},
        {"settings": {".rope.scaling.type": ESCAPE}},
        {"tensors": {ESCAPE: [1.0]}},
    ],
)
def test_text_from_a_file_stays_text(changes, sound, tmp_path):
    path = edited(sound, **changes).rename(tmp_path / f"{ESCAPE}.gguf")
    with pytest.raises(ValueError, match=r"\\x1b.*\\x1b") as caught:
        load(path)
    assert str(caught.value).isprintable()


@needs_llama_cpp
def test_the_parts_of_a_split_file_must_belong_together(sound, tmp_path):
    llama_cpp("gguf-split", "--split-max-tensors", 8, sound, tmp_path / "model")
    first, second, third = sorted(tmp_path.iterdir())
    data = second.read_bytes()
    second.write_bytes(third.read_bytes())
    with pytest.raises(ValueError, match=r"00002-of-00003.*split\.no is 2"):
        load(first)
    second.write_bytes(data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."))
    with pytest.raises(ValueError, match=r"'blk\.0\.attn_q\.weight', which belongs to an earlier"):
        load(first)


def string(text):
    return struct.pack("<Q", len(text)) + text


def start(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def array(kind, count, name=b"a"):
    return string(name) + struct.pack("<IIQ", 9, kind, count)


# Each is followed by 400 MB of zeros, which are valid numbers, and empty strings and names.
HEADERS = {
    "400,000,000 elements": start(keys=1) + array(0, 400_000_000),
    "50,000,000 elements": start(keys=1) + array(8, 50_000_000),
    "4,194,305 elements": start(keys=2) + array(0, 1) + b"\0" + array(0, 1 << 22, b"b"),
    "400,000,000 bytes in a string": start(keys=1)
    + string(b"a")
    + struct.pack("<IQ", 8, 4 * 10**8),
    "400,000,000 bytes in a name": start(keys=1) + struct.pack("<Q", 400_000_000),
    "30,000,000 keys": start(keys=30_000_000),
    "10,000,000 tensors": start(tensors=10_000_000),
    "50,000,000 dimensions": start(tensors=1) + string(b"a") + struct.pack("<I", 50_000_000),
    "an array of arrays": start(keys=1) + array(9, 1000),
}
CLAIMS = {
    "block_count is 10000": {".block_count": 10_000},
    "lacks 4590 of its weights": {".block_count": 512},
    "expert_count is 1000000": {".expert_count": 1_000_000, ".expert_used_count": 2},
    "embedding_length is 3000000000": {".embedding_length": 3_000_000_000},
    "its settings make it [1048576, 96]": {".feed_forward_length": 1 << 20},
}
# The caps are beyond what the imports took. A file is mapped, and its pages cost nothing yet.
CAPPED = """
import json, resource, sys, time
from transformers import LlamaModel, MixtralModel
import gguf
from torchq.transformers import load

pages = int(open("/proc/self/statm").read().split()[0])
memory, seconds = pages * resource.getpagesize() + 650_000_000, int(time.process_time()) + 6
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for path in sys.argv[1:]:
    try:
        print(json.dumps(f"loaded {type(load(path))}"))
    except ValueError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_a_file_past_a_limit_is_refused_at_once(sound, tmp_path):
    paths = {}
    for index, (message, data) in enumerate(HEADERS.items()):
        (path := tmp_path / f"header-{index}.gguf").write_bytes(data)
        os.truncate(path, len(data) + 400_000_000)
        paths[message] = path
    for index, (message, changes) in enumerate(CLAIMS.items()):
        paths[message] = edited(sound, changes).rename(tmp_path / f"claim-{index}.gguf")
    (path := tmp_path / "long.gguf").write_bytes(start(keys=3))
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        for name in (b"a", b"b", b"c"):
            file.write(string(name) + struct.pack("<IQ", 8, 30_000_000))
            file.truncate(file.seek(30_000_000, os.SEEK_CUR))
    paths["bytes of header"] = path
    for number in range(1025, 0, -1):
        os.link(sound, path := tmp_path / f"many-{number:05}-of-01025.gguf")
    paths["1,025 parts"] = path
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *paths.values()],
        cwd=Path(torchq.__file__).parent.parent,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    for message, line in zip(paths, done.stdout.splitlines(), strict=True):
        assert message in json.loads(line)
