"""llama.cpp as a peer, on the same weights. It needs `gguf`, and llama.cpp's programs."""

import json
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

from benchmarks.kept_files import kept
from benchmarks.model_cases import CALIBRATION, JUDGED, Case, off_topic
from torchq.transformers import export

TEXTS = {"manual": lambda: JUDGED, "data sets": off_topic}
JUDGED_WINDOWS = 8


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


def program(name: str, *arguments: object, programs: Path | None = None) -> str:
    """Runs a program of llama.cpp, from that folder or the PATH, and returns what it prints."""
    command = [str(Path(programs or "", f"llama-{name}")), *map(str, arguments)]
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout


class Workshop:
    """Makes and judges the GGUF files of one model, and keeps each in a folder for the next run."""

    def __init__(self, case: Case, folder: Path, programs: Path | None = None) -> None:
        self._folder, self._programs, self._threads = folder, programs, torch.get_num_threads()

        def write(path: Path) -> None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(case.name)
            if (model := case.load("auto")).config.model_type == "llama":
                write_gguf(model, path, tokenizer)
            else:
                export(model, path, "gguf", tokenizer=tokenizer)

        self._source = kept(folder / "F16" / "F16.gguf", write)

    def quantized(self, name: str, programs: Path | None = None) -> Path:
        """Returns a file of this type, made with an importance matrix of the calibration text."""
        run = self._reader("imatrix", "calibration", CALIBRATION, 16)
        matrix = kept(self._folder / "importance" / "all", partial(run, "-m", self._source, "-o"))

        def write(path: Path) -> None:
            arguments = "--imatrix", matrix, self._source, path, name.split()[-1], self._threads
            program("quantize", *arguments, programs=programs or self._programs)

        return kept(self._folder / name / "model.gguf", write)

    def divergence(self, path: Path, subject: str) -> float:
        """Returns a file's KL from the float model, on the second halves of a text's windows."""
        run = self._reader("perplexity", subject, TEXTS[subject](), JUDGED_WINDOWS)
        write = partial(run, "-m", self._source, "--kl-divergence-base")
        logits = kept(self._folder / subject / "logits", write)

        def judge(to: Path) -> None:
            printed = run("-m", path, "--kl-divergence-base", logits, "--kl-divergence")
            to.write_text(re.findall(r"Mean\s+KLD:\s+(\S+)", printed)[0])

        return float(kept(path.parent / f"{path.stem} on {subject}" / "KL", judge).read_text())

    def _reader(self, name: str, subject: str, text: str, windows: int) -> Callable[..., str]:
        (path := self._folder / f"{subject}.txt").write_text(text)
        arguments = "-t", self._threads, "-c", 512, "-f", path, "--chunks", windows
        return partial(program, name, *arguments, programs=self._programs)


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
