"""Tokens a second through `model.generate`, beside `llama-bench` on the same weights.

Each `--peer` is the path of a `llama-bench`, with any arguments of its own. `llama-quantize` must
be on the PATH. Contenders take turns, and each figure is the median of its rounds' ratios. Drafts
are turned off, since a model that is given random tokens soon repeats itself.
"""

import argparse
import copy
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import torchq
from benchmarks.llama_cpp_peer import bench, quantized_files
from benchmarks.memory_speed import MemoryReader
from benchmarks.model_cases import CASES
from benchmarks.ops.cpu import machine
from benchmarks.token_rates import token_times
from torchq.transformers import fuse_decoder

FORMATS = {"int8": "Q8_0", "int4": "Q4_0", "rot4": "Q4_0", "rot3": "Q4_0"}
SAMPLING = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}


def random_tokens(count: int) -> list[int]:
    return torch.randint(100, 30000, (count,), generator=torch.manual_seed(0)).tolist()


def decoding(model: Any, depth: int, steps: int, **options: Any) -> float:
    times = token_times(model, random_tokens(depth), steps + 1, **options)
    return steps / (times[-1] - times[0])


def prefill(model: Any, length: int) -> float:
    return length / token_times(model, random_tokens(length), 1)[0]


def in_turns(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    found = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
    return {name: [each[name] for each in found] for name in runs}


def ratio(above: list[float], *below: list[float]) -> float:
    """Compares with whichever of the others is the fastest."""
    fastest = max(below, key=statistics.median)
    return statistics.median(a / b for a, b in zip(above, fastest, strict=True))


def compare(
    case: str, ours: dict[str, Any], theirs: dict[str, Any], rounds: int
) -> dict[str, list[float]]:
    found = in_turns(ours | theirs, rounds)
    line = ", ".join(f"{name} {statistics.median(each):.1f}" for name, each in found.items())
    over = f"{ratio(found['torchq'], *map(found.get, theirs)):.2f}x" if theirs else ""  # type: ignore[arg-type]
    print(f"  {case}: {over} ({line})", flush=True)
    return found


def measure(model: Any, path: Path, options: argparse.Namespace, memory: MemoryReader) -> None:
    def peers(prompt: int, steps: int) -> dict[str, Any]:
        run = partial(bench, path=path, threads=options.threads, prompt=prompt, steps=steps)
        return {f"peer {i + 1}": partial(run, each) for i, each in enumerate(options.peer)}

    steps, rounds = options.steps, options.rounds
    run = partial(decoding, model, 4, steps)
    ours = {"torchq": run, "GB/s": lambda: memory.bytes_a_second() / 1e9}
    ours |= {"sampling": partial(run, **SAMPLING)}
    ours |= {
        "with lookup": partial(run, **SAMPLING, temperature=2.0, prompt_lookup_num_tokens=None)
    }
    ours |= {"without": partial(run, **SAMPLING, temperature=2.0)}
    ours |= {f"{rows} rows": partial(run, batch=rows) for rows in (4, 8)}
    in_turns(ours, 1)
    found = compare("decoding", ours, peers(0, steps), rounds)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    alone = found["torchq"]
    print(
        f"    it reads {size / 1e6:.0f} MB at {size / 1e9 * ratio(alone, found['GB/s']):.0%} of "
        f"the memory's speed; sampling is {ratio(found['sampling'], alone):.2f}x; a lookup that "
        f"finds little is {ratio(found['with lookup'], found['without']):.3f}x; 4 rows take "
        f"{ratio(alone, found['4 rows']):.2f}, and 8 take {ratio(alone, found['8 rows']):.2f}"
    )
    prefill(model, 512)
    compare("prefill of 512", {"torchq": partial(prefill, model, 512)}, peers(512, 0), rounds)
    for depth in options.depths:
        ours = {"torchq": partial(decoding, model, depth, steps)}
        compare(f"decoding after {depth}", ours, peers(depth, steps), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=[x for x in CASES if "smollm2" in x], default="smollm2")
    parser.add_argument("--peer", action="append", default=[], metavar="COMMAND")
    parser.add_argument("--recipes", nargs="+", choices=FORMATS, default=["int8", "int4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--depths", type=int, nargs="*", default=[], help="such as 8000")
    parser.add_argument("--cache", choices=["int8"])
    parser.add_argument("--folder", type=Path, help="keeps the GGUF files for the next run")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)

    print(machine(), options.model, sep="\n")
    floating = transformers.AutoModelForCausalLM.from_pretrained(CASES[options.model].name)
    memory = MemoryReader(options.threads)
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        files = quantized_files(floating, folder, set(FORMATS.values())) if options.peer else {}
        for recipe in options.recipes:
            print(recipe)
            model = torchq.quantize_model(copy.deepcopy(floating), recipe, progress=False)
            path = files.get(FORMATS[recipe], folder)
            measure(fuse_decoder(model, cache=options.cache), path, options, memory)


if __name__ == "__main__":
    main()
