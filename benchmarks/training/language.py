"""A language model's divergence from itself, quantized without training and with it."""

import argparse
import copy
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import torchq
from benchmarks.model_cases import CASES, JUDGED, divergence, prose, windows
from benchmarks.ops.cpu import machine

JUDGED_TOPICS = "objects", "execmodel", "types"


def other_topics() -> str:
    """Some topics repeat parts of others, so every judged sentence is taken out."""
    sentences = prose(*(text for name, text in topics.items() if name not in JUDGED_TOPICS))
    return ". ".join(dict.fromkeys(s for s in sentences.split(". ") if s not in JUDGED))


def distil(model: Any, teacher: Any, batches: torch.Tensor, rate: float) -> None:
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], rate, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, len(batches), pct_start=0.1, cycle_momentum=False
    )
    for batch in batches:
        with torch.no_grad():
            expected = teacher(batch)
        divergence(model(batch), expected).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["smollm2", "gpt2"], default="smollm2")
    parser.add_argument("--recipe", default="int4")
    parser.add_argument("--weight-scales", choices=["data", "average", "learned"])
    parser.add_argument("--steps", type=int, default=80, help="each of one window of 256 tokens")
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    transformers.logging.disable_progress_bar()

    case = CASES[options.model]
    teacher, judged = case.load(), case.batches(case.name, JUDGED, 4)

    @torch.no_grad()
    def show(name: str, model: Any) -> None:
        mean = sum(divergence(model(**batch), teacher(**batch)) for batch in judged) / len(judged)
        print(f"  {name:<26}{mean:.4f}", flush=True)

    print(machine(), f"{case.name}, {options.recipe}, mean KL from float32", sep="\n")
    show("float32", teacher)
    show("without training", torchq.quantize_model(copy.deepcopy(teacher), options.recipe))
    model = copy.deepcopy(teacher)
    torchq.prepare_qat(model, options.recipe, weight_scales=options.weight_scales)
    model.get_input_embeddings().requires_grad_(False)
    text = windows(case.name, other_topics(), 200, 256)
    start = time.perf_counter()
    distil(
        model,
        teacher,
        text[torch.randperm(max(options.steps, 200))[: options.steps] % 200],
        options.rate,
    )
    show(f"trained for {time.perf_counter() - start:.0f} s", model)
    with torch.no_grad():
        trained = model(**judged[0]).logits
        show("converted", torchq.convert(model))
        apart = (model(**judged[0]).logits - trained).norm() / trained.norm()
    print(f"Its logits differ from the trained model's by {apart:.2%}.")


if __name__ == "__main__":
    main()
