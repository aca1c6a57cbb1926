"""`torchq quantize --recipe Q4_K_M` and the like, beside llama-quantize's file of the same name.

Both get the same text, unless torchq is given none by `--auto`. llama-perplexity judges them. It
needs llama.cpp's programs on the PATH, and `gguf`.
"""

import argparse
import shlex
import statistics
from collections import Counter
from functools import partial
from pathlib import Path

import gguf
import torch

from benchmarks.kept_files import kept
from benchmarks.llama_cpp_peer import TEXTS, Workshop, bench
from benchmarks.model_cases import CALIBRATION, CASES
from benchmarks.ops.cpu import machine
from torchq._cli.main import main as command_line


def quantize(name: str, mix: str, calibration: str, path: Path) -> None:
    options = "--recipe", mix, "--calibration", calibration, "--test-windows", "0"
    command_line(["quantize", name, *options, "--out", str(path)])


def shares_of_types(path: Path) -> str:
    counts = Counter[str]()
    for tensor in gguf.GGUFReader(path).tensors:
        counts[tensor.tensor_type.name] += tensor.n_elements
    shares = ((kind, count / counts.total()) for kind, count in counts.most_common())
    return ", ".join(f"{share:.0%} {kind}" for kind, share in shares if share > 0.005)


def megabytes(path: Path) -> str:
    """Counts the tensors alone, since the peer's source file holds less of the tokenizer."""
    return f"{sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors) / 1e6:.1f}"


def compare_speeds(command: str, ours: Path, theirs: Path, rounds: int) -> None:
    for stage, prompt, steps in (("prefill", 256, 0), ("decoding", 0, 48)):
        rate = partial(bench, command, threads=torch.get_num_threads(), prompt=prompt, steps=steps)
        ratio = statistics.median(rate(ours) / rate(theirs) for _ in range(rounds))
        print(f"  {stage} in {shlex.split(command)[0]}: {ratio:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the files for the next run")
    parser.add_argument("--model", choices=["gpt2", "smollm2-1.7b"], default="smollm2-1.7b")
    parser.add_argument("--mixes", nargs="+", default=["Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"])
    parser.add_argument("--auto", action="store_true")
    parser.add_argument("--bench", metavar="COMMAND", help="a llama-bench, to compare speeds by")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    case, folder = CASES[options.model], options.folder
    workshop = Workshop(case, folder)
    (text := folder / "calibration.txt").write_text(CALIBRATION)
    print(machine())
    for mix in options.mixes:
        write = partial(quantize, case.name, mix, "auto" if options.auto else str(text))
        ours = kept(folder / f"torchq {mix}{' auto' * options.auto}" / "model.gguf", write)
        theirs = workshop.quantized(f"llama.cpp {mix}")
        sizes = " and ".join(map(megabytes, (ours, theirs)))
        print(f"{mix}: {sizes} MB, with {shares_of_types(ours)}")
        if options.bench:
            compare_speeds(options.bench, ours, theirs, options.rounds)
            continue
        for subject in TEXTS:
            own, other = (workshop.divergence(each, subject) for each in (ours, theirs))
            print(
                f"  KL on the {subject}: {own:.4f} and {other:.4f}, {own / other:.2f}x", flush=True
            )


if __name__ == "__main__":
    main()
