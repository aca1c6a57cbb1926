"""KL divergence against bits a weight, for torchq and its peers on one language model.

torchq and the importance matrices get the same text. Every model is judged as `llama-perplexity`
does it, on the second halves of windows of 512 tokens. It needs `gguf` and `bitsandbytes`, and the
programs of llama.cpp and ik_llama.cpp.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor

import torchq
from benchmarks.kept_files import kept
from benchmarks.llama_cpp_peer import JUDGED_WINDOWS, TEXTS, Workshop
from benchmarks.model_cases import CALIBRATION, CASES, windows

CASE = CASES["smollm2-1.7b"]
TYPES = {
    "llama.cpp": ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M"),
    "ik_llama.cpp": ("IQ2_KL", "IQ3_K", "IQ4_KSS", "IQ4_KS", "IQ4_K"),
}
# These are the sizes of llama.cpp's types.
MEGABYTES = 674, 860, 927, 1055


class Point(NamedTuple):
    """`divergences` has one for each of the texts."""

    size: int
    divergences: list[float]


Contenders = Iterator[tuple[str, Callable[[], Point]]]


def predictions(model: Any, text: str) -> Iterator[Tensor]:
    for window in windows(CASE.name, text, JUDGED_WINDOWS):
        yield model(window, logits_to_keep=256).logits[0, :-1].float().log_softmax(-1)


def divergences(model: Any, folder: Path) -> list[float]:
    def write(path: Path) -> None:
        original = CASE.load()
        torch.save([list(predictions(original, text())) for text in TEXTS.values()], path)

    expected = torch.load(kept(folder / "float32" / "predictions.pt", write), mmap=True)
    return [
        sum(
            float((p.exp() * (p - q)).sum(-1).mean()) / JUDGED_WINDOWS
            for p, q in zip(own, predictions(model, text()), strict=True)
        )
        for own, text in zip(expected, TEXTS.values(), strict=True)
    ]


def gguf_point(name: str, programs: Path, workshop: Callable[[], Workshop]) -> Point:
    path = workshop().quantized(name, programs)
    return Point(path.stat().st_size, [workshop().divergence(path, subject) for subject in TEXTS])


def gguf_contenders(peer: str, programs: Path, workshop: Callable[[], Workshop]) -> Contenders:
    for name in TYPES[peer]:
        yield name, partial(gguf_point, f"{peer} {name}", programs, workshop)


def bitsandbytes_point(folder: Path) -> Point:
    """It leaves the table floating, so the model is in bfloat16, as its users have it."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = CASE.loader.from_pretrained(CASE.name, dtype=torch.bfloat16, quantization_config=config)
    size = sum(
        tensor.nbytes for tensor in {x.data_ptr(): x for x in model.state_dict().values()}.values()
    )
    return Point(size, divergences(model, folder))


def checkpoint_of(folder: Path, megabytes: int) -> Path:
    return folder / "torchq" / f"{megabytes}.safetensors"


def torchq_point(megabytes: int, folder: Path) -> Point:
    options = {
        "calibration": CASE.batches(CASE.name, CALIBRATION, 16),
        "max_bytes": megabytes * 1e6,
    }
    model = torchq.quantize_model(CASE.load(torch.bfloat16), "rot4", **options)
    (path := checkpoint_of(folder, megabytes)).parent.mkdir(parents=True, exist_ok=True)
    torchq.save(model, path)
    return Point(path.stat().st_size, divergences(torch.nn.Module.float(model), folder))


def measured(measure: Callable[[], Point], folder: Path) -> Point:
    path = kept(folder / "point.json", lambda path: path.write_text(json.dumps(measure())))
    return Point(*json.loads(path.read_text()))


def draw(series: dict[str, dict[str, Point]], weights: int, path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for (name, points), style in zip(series.items(), ("o-", "D", "s", "^"), strict=False):
        places = {label: (8 * p.size / weights, p.divergences[0]) for label, p in points.items()}
        (line,) = axes.plot(*zip(*places.values(), strict=True), style, label=name, markersize=5)
        for label, place in places.items():
            beside = {"xytext": (5, 1), "textcoords": "offset points"}
            axes.annotate(label, place, fontsize=7, color=line.get_color(), **beside)
    axes.set(yscale="log", xlabel="bits a weight", ylabel="KL divergence (lower is better)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(CASE.name.partition("/")[2])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps files and results for the next run")
    for peer in TYPES:
        parser.add_argument(
            f"--{peer}", type=Path, required=True, help="the folder of its programs"
        )
    parser.add_argument("--only", help="measures one quantizer, and draws no chart")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, default=Path("docs/sizes.svg"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    folder = options.folder
    # The fork reads the types of both.
    workshop = cache(partial(Workshop, CASE, folder / "gguf", vars(options)["ik_llama.cpp"]))
    contenders = {
        "torchq": ((f"{size} MB", partial(torchq_point, size, folder)) for size in MEGABYTES),
        **{peer: gguf_contenders(peer, vars(options)[peer], workshop) for peer in TYPES},
        "bitsandbytes": iter([("NF4", partial(bitsandbytes_point, folder))]),
    }
    series: dict[str, dict[str, Point]] = {}
    for name in [options.only] if options.only else contenders:
        for label, measure in contenders[name]:
            point = measured(measure, folder / "points" / name / label)
            series.setdefault(name, {})[label] = point
            found = "".join(f"{each:>9.4f}" for each in point.divergences)
            print(f"{name:<14}{label:<10}{point.size / 1e6:>7.0f} MB{found}", flush=True)
    if not options.only:
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(CASE.name)
            )
        draw(series, empty.num_parameters(), options.chart)


if __name__ == "__main__":
    main()
