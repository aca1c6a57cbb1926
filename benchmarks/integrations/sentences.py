"""`SentenceTransformer.encode` of sentences of mixed lengths, beside ONNX Runtime's int8.

The peer takes the transformer's place in the same pipeline, so both tokenize and pool alike.
"""

import argparse
import copy
import logging
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from sentence_transformers import SentenceTransformer
from transformers.modeling_outputs import BaseModelOutput

import torchq
from benchmarks.fusion import inference_peers as peers
from benchmarks.fusion.inference_cases import FirstResult
from benchmarks.model_cases import JUDGED
from benchmarks.ops.cpu import machine
from benchmarks.timing import race


def with_onnx_runtime(model: SentenceTransformer, folder: Path) -> SentenceTransformer:
    result, tokens = copy.deepcopy(model), torch.ones(2, 9, dtype=torch.long)
    inner, floats, path = result[0].auto_model, folder / "float.onnx", folder / "int8.onnx"
    peers.export_floats(FirstResult(inner).eval(), (tokens, tokens.tril(5)), floats)
    peers.onnx_runtime_dynamic(floats, inner.config, path)
    run = peers.in_onnx_runtime(path)
    inner.forward = lambda input_ids, attention_mask, **_: BaseModelOutput(
        run(input_ids, attention_mask)
    )
    return result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 256])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    floating = SentenceTransformer(options.model)
    sentences = [each for each in JUDGED.split(". ") if 3 <= len(each.split()) <= 90]
    with TemporaryDirectory() as folder:
        models = {"float": floating, "ONNX Runtime": with_onnx_runtime(floating, Path(folder))}
    models["torchq"] = torchq.fuse(torchq.quantize_model(copy.deepcopy(floating), progress=False))
    print(machine())
    for count in options.counts:
        runs = {who: partial(each.encode, sentences[:count]) for who, each in models.items()}
        times, exact = race(runs, 3), runs["float"]()
        for who, seconds in times.items():
            error = 1 - floating.similarity_pairwise(runs[who](), exact).mean()
            ratio = seconds / times["torchq"]
            print(f"  {count} by {who}: {seconds * 1e3:.1f} ms, {ratio:.2f}x, error {error:.5f}")


if __name__ == "__main__":
    main()
