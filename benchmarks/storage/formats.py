"""SmolLM2 on its way to llama.cpp, and back: fidelity there, and memory and speed here.

It needs llama.cpp's programs on the PATH, and `python -m pip install gguf`.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import torchq
from benchmarks.calibration.fidelity import process_bytes
from benchmarks.llama_cpp_peer import TEXTS, Workshop, bench
from benchmarks.model_cases import CASES
from benchmarks.ops.cpu import machine
from benchmarks.token_rates import STEPS, rates, token_times
from torchq._cli.main import main as command_line
from torchq._memory import release_freed_memory
from torchq.transformers import fuse_decoder, load

CASE = CASES["smollm2"]


def compare_fidelity(workshop: Workshop, files: dict[str, Path]) -> None:
    for name, path in files.items():
        found = (f"{workshop.divergence(path, subject):.4f} on the {subject}" for subject in TEXTS)
        print(f"{name}, {path.stat().st_size / 1e6:.1f} MB: KL {', '.join(found)}")


def compare_speed(name: str, path: Path) -> None:
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = process_bytes("VmRSS"), time.perf_counter()
    model = load(path)
    seconds, peak = time.perf_counter() - start, process_bytes("VmHWM") - before
    size = torchq.report(model).bytes_after
    print(f"{name}: {size / 1e6:.0f} MB in {seconds:.1f} s, with a peak of {peak / size:.2f}x")
    ours = rates({"ours": partial(token_times, fuse_decoder(model))}, 256, rounds=5)
    for stage, found, steps in zip(("prefill", "decoding"), ours, (0, STEPS), strict=True):
        theirs = bench("llama-bench -fa 1", path, 2, 256, steps)
        print(f"  {stage}: {found['ours']:.0f} a second, {found['ours'] / theirs:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", type=Path, help="a file that `quantize --format gguf` has made")
    ours = parser.parse_args().ours
    torch.set_num_threads(2)
    transformers.logging.disable_progress_bar()
    print(machine())
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        workshop = Workshop(CASE, folder)
        theirs = {name: workshop.quantized(name) for name in ("Q4_K_M", "Q4_0", "Q4_1", "Q6_K")}
        for name, path in theirs.items():
            compare_speed(name, path)
        if ours is None:
            ours = folder / "ours.gguf"
            command_line(["quantize", CASE.name, "--format", "gguf", "--out", str(ours)])
        compare_fidelity(workshop, {"torchq": ours} | {n: theirs[n] for n in ("Q4_1", "Q4_K_M")})


if __name__ == "__main__":
    main()
