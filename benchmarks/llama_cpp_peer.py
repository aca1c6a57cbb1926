"""llama.cpp as a peer, on the same weights. It needs `gguf`, and llama.cpp's programs."""

import json
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gguf


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    """Writes a Llama model in float16, with SmolLM2's tokenizer or with none."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2" if tokenizer else "none")
    if tokenizer:
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        values = weight.detach().half() if weight.ndim == 2 else weight.detach().float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized_files(model: Any, folder: Path, formats: Iterable[str]) -> dict[str, Path]:
    """Gives each file a table of Q8_0, as torchq's recipes have."""
    source, files = folder / "F16.gguf", {name: folder / f"{name}.gguf" for name in formats}
    if not all(path.exists() for path in files.values()):
        write_gguf(model, source)
        for name, path in files.items():
            program("quantize", "--token-embedding-type", "q8_0", source, path, name)
        source.unlink()
    return files


def program(name: str, *arguments: object) -> str:
    """Runs one of llama.cpp's programs, which must be on the PATH, and returns what it prints."""
    command = [f"llama-{name}", *map(str, arguments)]
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout


def with_importance(
    model: Any, tokenizer: Any, text: str, folder: Path
) -> tuple[Path, Callable[[str], Path]]:
    """Returns the float16 file, and a function that quantizes it by 16 windows of the text."""
    source, matrix = folder / "F16.gguf", folder / "importance.gguf"
    write_gguf(model, source, tokenizer)
    (folder / "text").write_text(text)
    program("imatrix", "-m", source, "-f", folder / "text", "-o", matrix, "--chunks", 16)

    def quantize(name: str) -> Path:
        program("quantize", "--imatrix", matrix, source, path := folder / f"{name}.gguf", name)
        return path

    return source, quantize


def bench(command: str, path: Path, threads: int, prompt: int, steps: int) -> float:
    """Returns `llama-bench`'s tokens a second in the steps, or if there are none, in the prompt."""
    arguments = [*shlex.split(command), "-m", path, "-t", threads, "-r", 1, "-o", "json"]
    if prompt and steps:
        # The fork has its own option for a context that isn't timed.
        usage = subprocess.run([str(arguments[0]), "-h"], capture_output=True, text=True).stdout
        depth = (
            ["-gp", f"{prompt},{steps}", "-n", 0]
            if " -gp " in usage
            else ["-d", prompt, "-n", steps]
        )
        arguments += ["-p", 0, *depth]
    else:
        arguments += ["-p", prompt, "-n", steps]
    printed = subprocess.run(list(map(str, arguments)), check=True, capture_output=True).stdout
    return float(re.findall(rb'"avg_ts": ([\d.]+)', printed)[-1])
