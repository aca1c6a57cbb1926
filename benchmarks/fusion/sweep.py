"""Fuses each generating architecture of transformers at a tiny size, and checks the result.

    python -m benchmarks.fusion.sweep [--jobs N] [--group GROUP] [model_type ...]

The fused and unfused models generate along the same tokens, from prompts of several lengths.
Each call is made again, since the first of a kind runs the ordinary code to capture it.

    fused      The logits agree, and in the repeats the engine ran each quantized layer of a block.
    partly     They agree, but some such layers ran as modules, or a graph left them to torch.
    unfused    They agree, but all of them ran as modules.
    recaptured They agree, but each new length needs another graph.
    WRONG      They differ.
    failed     The fused model raised, crashed or hung.
    not built  The unfused model doesn't generate. It is left out of the share.

A fused model's line says whether its tokens are streamed, and any costly ops that torch runs. For
a causal model it also says whether a token's logits keep their bits however it is batched.
"""

import argparse
import copy
import gc
import logging
import multiprocessing
import re
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from torch import Tensor
from torch.nn import Module, ModuleList

import torchq
from benchmarks.models.coverage import RECIPE
from benchmarks.models.tiny_configs import GROUPS, build, inputs_for, lacks_media, plain_tokens
from torchq._runtime.compiling import Compiled
from torchq._runtime.lines import MISS
from torchq.nn._layers import QuantizedLayer
from torchq.transformers import fuse_decoder

TOLERANCE, MOST_SECONDS, MOST_BYTES = 2e-3, 60, 8 << 30
# Rounding may flip a close choice of expert or of key. Unlike a fault, that goes with other tokens.
CHOOSERS, RETRIES = r"(?i)expert|moe|router|indexer", 3
# These lists of modules hold something other than blocks.
NOT_BLOCKS = r"merger|projector|embed|heads"
PRODUCTS = {"torchq.linear", "torchq._expert_linear"}
COSTLY = {"scaled_dot_product_attention", "softmax", "scan", "topk", "linear", "bmm", "einsum"}
COSTLY |= {"conv1d", "torchq.convolution"}


class Call(NamedTuple):
    """With no new tokens, it calls `forward`, which gives logits for the whole prompt."""

    lengths: tuple[int, ...]
    new_tokens: int


# With a window of 8, some prompts cross it, and others leave that to the decoded tokens.
CALLS = Call((7, 4), 5), Call((11,), 3), Call((9, 13), 3), Call((6,), 6), Call((12, 7), 0)
# These reach lengths that no earlier call did. Some bound may lie below any one of them.
LONGER_CALLS = Call((18,), 3), Call((23,), 3)


class Outcome(NamedTuple):
    verdict: str
    detail: str


def logits_of(model: Any, call: Call, seed: int = 0) -> Tensor:
    """Returns a row for each token that isn't padding.

    The new tokens are forced, and random, since a random model tends to repeat one token.
    """
    inputs, batch = inputs_for(model, call.lengths, seed), len(call.lengths)
    generator = torch.Generator().manual_seed(seed + 1000)
    forced = plain_tokens(call.new_tokens or 10, batch, generator=generator)
    torch.manual_seed(seed)
    if not call.new_tokens:
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = forced.T.contiguous()
        logits: Tensor = model(**inputs).logits
        if model.config.is_encoder_decoder:
            return logits.flatten(0, 1)
        mask = inputs["attention_mask"].bool()
        width = min(logits.shape[1], mask.shape[1])
        return logits[:, -width:][mask[:, -width:]]
    seen: list[Tensor] = []

    def force(_: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.clone())
        return torch.full_like(scores, -torch.inf).scatter(1, forced[len(seen) - 1, :, None], 0.0)

    model.generate(
        **inputs,
        max_new_tokens=call.new_tokens,
        do_sample=False,
        num_beams=1,
        logits_processor=transformers.LogitsProcessorList([force]),
    )
    if len(seen) != call.new_tokens:
        raise RuntimeError(f"generate took {len(seen)} steps, and not {call.new_tokens}")
    return torch.cat(seen)


def error_of(actual: Tensor, expected: Tensor) -> float:
    """Returns the worst token's relative error. Both models must ban the same logits."""
    banned = expected <= torch.finfo(expected.dtype).min
    if actual.shape != expected.shape or not torch.equal(actual[banned], expected[banned]):
        return torch.inf
    actual, expected = actual.masked_fill(banned, 0), expected.masked_fill(banned, 0)
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def layers_of_blocks(model: Module) -> dict[Module, str]:
    """Names the quantized layers that are within a list of blocks."""
    return {
        layer: name
        for path, blocks in model.named_modules()
        if isinstance(blocks, ModuleList) and not re.search(NOT_BLOCKS, path)
        for name, layer in blocks.named_modules(prefix=path)
        if isinstance(layer, QuantizedLayer)
    }


@contextmanager
def watching(layers: dict[Module, str]) -> Iterator[set[str]]:
    """Gathers the names of the layers that run. A hook would make a fused model fall back."""
    codes, ran = {type(layer).forward.__code__ for layer in layers}, set()

    def notice(frame: FrameType, *_: object) -> None:
        if frame.f_code in codes and (name := layers.get(frame.f_locals["self"])):
            ran.add(name)

    earlier = sys.gettrace()
    sys.settrace(notice)
    try:
        yield ran
    finally:
        sys.settrace(earlier)


@contextmanager
def serving() -> Iterator[list[Compiled]]:
    """Gathers the graphs that serve calls."""
    graphs: list[Compiled] = []

    def watching_method(name: str) -> Any:
        method = getattr(Compiled, name)

        def watched(graph: Compiled, *args: Any) -> Any:
            result = method(graph, *args)
            graphs.extend([graph] * (result is not MISS and not isinstance(result, str)))
            return result

        return mock.patch.object(Compiled, name, watched)

    with watching_method("__call__"), watching_method("plan"):
        yield graphs


def graphs_of(model: Any, call: Call) -> list[Compiled]:
    with serving() as graphs:
        logits_of(model, call)
    return graphs


def decoding_of(model: Any) -> str:
    shorter, longer = (graphs_of(model, Call((6,), count)) for count in (3, 4))
    programs = sum(len(graph.programs) for graph in longer[len(shorter) :])
    return f"{programs} programs a step" if programs else "streamed"


def has_same_bits(model: Any) -> bool:
    """Compares a text's logits alone, behind padding in a batch, and as a prompt."""
    prompts = plain_tokens(2, 9, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(9) >= torch.tensor([[3], [0]])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def generate(tokens: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        found = model.generate(tokens, attention_mask=seen.long(), **options)
        return found.sequences[:1], torch.stack(found.logits)[:, 0]

    text, alone = generate(prompts[:1, 3:], mask[:1, 3:])
    in_prompt = generate(text[:, :-1], torch.ones_like(text[:, :-1]))[1][0]
    return torch.equal(generate(prompts, mask)[1], alone) and torch.equal(in_prompt, alone[-1])


@contextmanager
def reasons_given() -> Iterator[list[str]]:
    """Gathers what torchq warns of or logs. The list is filled on leaving."""
    logger, handler = logging.getLogger("torchq"), BufferingHandler(1 << 20)
    reasons: list[str] = []
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield reasons
    logger.removeHandler(handler)
    messages = [str(w.message) for w in caught] + [r.getMessage() for r in handler.buffer]
    ours = (message for message in messages if message.startswith("torchq"))
    reasons += dict.fromkeys(text.split("because ", 1)[-1][:200] for text in ours)


def judge(model: Any, expected: dict[Call, Tensor], needed: set[str], checks_bits: bool) -> Outcome:
    """Fuses a copy of the model. `needed` names the layers that the unfused model ran."""
    with reasons_given() as reasons:
        fused = fuse_decoder(copy.deepcopy(model))
        first = {call: logits_of(fused, call) for call in CALLS}
        # Qwen-VL's `forward` changes the model, so it takes a few calls to fuse its parts instead.
        for _ in range(2):
            logits_of(fused, CALLS[-1])
        with watching(layers_of_blocks(fused)) as ran, serving() as graphs:
            again = {call: logits_of(fused, call) for call in CALLS}
        decoding, known, are_new = decoding_of(fused), set(graphs), []
        for call in LONGER_CALLS:
            with serving() as used:
                first[call] = again[call] = logits_of(fused, call)
            are_new.append(not known.issuperset(used))
            known.update(used)
    chooses = any(re.search(CHOOSERS, f"{n} {type(m).__name__}") for n, m in model.named_modules())
    worst, flipped = 0.0, False
    for call in expected:
        error = max(error_of(results[call], expected[call]) for results in (first, again))
        for seed in range(1, 1 + RETRIES * chooses):
            if TOLERANCE < error < torch.inf:
                error = error_of(logits_of(fused, call, seed), logits_of(model, call, seed))
                flipped = True
        if error > TOLERANCE:
            return Outcome("WRONG", f"error {error:.1e} in {call}")
        worst = max(worst, error)
    if ran:
        places = sorted({re.split(r"\.\d", name)[0] for name in ran})
        where = f"{len(ran)} of {len(needed)} layers, in {', '.join(places)}"
        return Outcome("unfused" if ran >= needed else "partly", "; ".join([where, *reasons[:3]]))
    left = {op: reason for graph in graphs for op, _, reason in graph.left}
    if products := [f"torch runs {op}: {left[op]}" for op in PRODUCTS & left.keys()]:
        return Outcome("partly", "; ".join(products))
    notes = [f"error {worst:.1e}", decoding]
    if checks_bits:
        notes += ["same bits" if has_same_bits(fused) else "bits vary with the batch"]
    notes += ["after a flipped choice"] * flipped + ["with text only"] * lacks_media(model)
    notes += [f"torch runs {op}: {left[op]}" for op in sorted(COSTLY & left.keys())]
    return Outcome("recaptured" if all(are_new) else "fused", "; ".join(notes + reasons[:2]))


def describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:160]
    return f"{type(error).__name__}: {text} ({Path(frame.filename).name}:{frame.lineno})"


def examine(group: str, model_type: str, pipe: Connection) -> None:
    """Runs in a child. Before each stage it sends the outcome that holds if it dies there."""
    signal.alarm(MOST_SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    verdict = "not built"
    try:
        pipe.send(Outcome(verdict, ""))
        model = torchq.quantize_model(build(model_type, group), RECIPE, progress=False)
        with watching(layers_of_blocks(model)) as needed:
            expected = {call: logits_of(model, call) for call in CALLS + LONGER_CALLS}
        if not needed:
            raise ValueError("it runs no quantized layer of a block")
        if any(error_of(logits, logits) for logits in expected.values()):
            raise ValueError("its logits aren't finite")
        pipe.send(Outcome(verdict := "failed", ""))
        pipe.send(judge(model, expected, needed, group == "causal"))
    except Exception as error:
        pipe.send(Outcome(verdict, describe(error)))


def outcomes_of(cases: list[tuple[str, str]], jobs: int) -> Iterator[tuple[str, str, Outcome]]:
    """Forks for each case. A pool would be lost with the first child that crashed."""
    context, waiting = multiprocessing.get_context("fork"), cases[::-1]
    running: dict[Any, tuple[tuple[str, str], Any, Connection]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            case, (reader, writer) = waiting.pop(), context.Pipe(duplex=False)
            child = context.Process(target=examine, args=(*case, writer))
            child.start()
            writer.close()
            running[child.sentinel] = case, child, reader
        for sentinel in wait(list(running)):
            case, child, reader = running.pop(sentinel)
            child.join()
            outcome = Outcome("not built", "")
            with suppress(EOFError):
                while reader.poll():
                    outcome = reader.recv()
            if code := child.exitcode:
                cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                verdict = "not built" if outcome.verdict == "not built" else "failed"
                outcome = Outcome(verdict, "it hung" if code == -signal.SIGALRM else str(cause))
            yield *case, outcome


def line(group: str, model_type: str, outcome: Outcome) -> str:
    return f"{group:8}{model_type:26}{outcome.verdict:11}{outcome.detail}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="model_type")
    parser.add_argument("--group", choices=GROUPS, action="append", help="by default, all")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to run at once")
    arguments = parser.parse_args()
    chosen, groups = set(arguments.model_types), arguments.group or list(GROUPS)
    cases = [(g, kind) for g in groups for kind in GROUPS[g] if not chosen or kind in chosen]
    if unknown := chosen - {kind for _, kind in cases}:
        parser.error(f"not in {' or '.join(groups)}: {', '.join(sorted(unknown))}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # What is imported on first use is then imported once, and not in each child.
    logits_of(torchq.quantize_model(build("llama"), RECIPE, progress=False), CALLS[0])
    gc.freeze()

    results = []
    for result in outcomes_of(cases, arguments.jobs):
        results.append(result)
        print(line(*result), flush=True)
    print("\nNot fused:")
    rest = [result for result in results if result[2].verdict != "fused"]
    for result in sorted(rest, key=lambda result: (result[2].verdict, result[:2])):
        print(line(*result))
    print()
    for group in groups:
        counts = Counter(outcome.verdict for g, _, outcome in results if g == group)
        if built := counts.total() - counts["not built"]:
            fused = counts.pop("fused", 0)
            others = "".join(f", {count} {verdict}" for verdict, count in sorted(counts.items()))
            print(f"{group}: {fused} of {built} fuse ({fused / built:.0%}){others}")
    sys.exit(any(outcome.verdict in ("WRONG", "failed") for *_, outcome in results))


if __name__ == "__main__":
    main()
