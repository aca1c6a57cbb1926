"""Whisper-base and Flan-T5 small through `model.generate`, beside CTranslate2, both in int8.

A call runs the encoder and then generates exactly 32 tokens, since no contender may end its text.
Contenders take turns. Agreement is the share of the float model's tokens that a contender gives
too, in the same order. CTranslate2 runs on as many threads as torchq, and also on one, which can
be faster for small models. It needs the package ctranslate2.
"""

import argparse
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ctranslate2
import scipy
import torch
import transformers

import torchq
from benchmarks.fusion.inference_cases import sound
from benchmarks.kept_files import kept
from benchmarks.model_cases import JUDGED
from benchmarks.ops.cpu import machine
from benchmarks.timing import race
from torchq.transformers import fuse_decoder

TOKENS = 32
LENGTH = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
SAMPLING_RATE = 16_000


def read_audio(path: Path | None) -> Any:
    """The samples of a mono WAV file at Whisper's rate, or with no file some tones."""
    if path is None:
        return sound(JUDGED)[0].numpy() / 10
    rate, samples = scipy.io.wavfile.read(path)
    if samples.ndim != 1:
        raise ValueError(f"{path} has {samples.shape[1]} channels, and must have one")
    samples = scipy.signal.resample_poly(samples.astype("float32"), SAMPLING_RATE, rate)
    return samples / abs(samples).max()


class Whisper:
    name, beams = "openai/whisper-base", 5
    loader, peer_class = transformers.AutoModelForSpeechSeq2Seq, ctranslate2.models.Whisper

    def __init__(self, options: argparse.Namespace) -> None:
        processor = transformers.AutoProcessor.from_pretrained(self.name)
        audio = read_audio(options.audio)
        inputs = processor(audio, sampling_rate=SAMPLING_RATE, return_tensors="pt")
        self.features = inputs.input_features.contiguous()
        self.end = processor.tokenizer.eos_token_id

    def generate(self, model: Any, beams: int) -> list[int]:
        options = {"language": "en", "task": "transcribe", "num_beams": beams}
        return model.generate(self.features, **options, **LENGTH)[0].tolist()

    def generate_in_peer(self, peer: Any, beams: int) -> list[int]:
        (result,) = peer.generate(
            ctranslate2.StorageView.from_array(self.features.numpy()),
            [["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]],
            beam_size=beams,
            # It generates half of this, and has no least length. -1 is the model's own list.
            max_length=2 * TOKENS,
            suppress_tokens=[-1, self.end],
        )
        return result.sequences_ids[0]


class FlanT5:
    name, beams = "google/flan-t5-small", 4
    loader, peer_class = transformers.AutoModelForSeq2SeqLM, ctranslate2.Translator
    prompt = (
        "Translate English to German: The city opened a new library last week. It has more than "
        "a million books, and a large garden where children can read and play in the summer."
    )

    def __init__(self, options: argparse.Namespace) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        self.inputs = self.tokenizer(self.prompt, return_tensors="pt")

    def generate(self, model: Any, beams: int) -> list[int]:
        return model.generate(**self.inputs, num_beams=beams, **LENGTH)[0, 1:].tolist()

    def generate_in_peer(self, peer: Any, beams: int) -> list[int]:
        (result,) = peer.translate_batch(
            [self.inputs.tokens()],
            beam_size=beams,
            min_decoding_length=TOKENS,
            max_decoding_length=TOKENS,
        )
        return self.tokenizer.convert_tokens_to_ids(result.hypotheses[0])


CASES = {"whisper-base": Whisper, "flan-t5-small": FlanT5}


def agreement(who: str, tokens: list[int], expected: list[int]) -> float:
    if len(tokens) != TOKENS:
        raise RuntimeError(f"{who} generated {len(tokens)} tokens, and not {TOKENS}")
    return SequenceMatcher(None, tokens, expected).ratio()


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    case = CASES[name](options)
    load = partial(case.loader.from_pretrained, case.name, dtype=torch.float32)
    floating, model = load(), fuse_decoder(torchq.quantize_model(load(), "int8", progress=False))
    converter = ctranslate2.converters.TransformersConverter(case.name)
    path = kept(folder / "ctranslate2" / "model", partial(converter.convert, quantization="int8"))
    contenders = {"torchq": partial(case.generate, model)}
    for who, threads in {"CTranslate2": options.threads, "CTranslate2, 1 thread": 1}.items():
        peer = case.peer_class(str(path), compute_type="int8", intra_threads=threads)
        contenders[who] = partial(case.generate_in_peer, peer)
    for beams in (1, case.beams):
        runs = {who: partial(generate, beams) for who, generate in contenders.items()}
        expected = case.generate(floating, beams)
        shares = {who: agreement(who, run(), expected) for who, run in runs.items()}
        times = race(runs, options.seconds)
        title = f"{name}, {beams} beams" if beams > 1 else f"{name}, greedy"
        print(f"{title:<30}ms  agreement  torchq's speed")
        for who, seconds in times.items():
            figures = f"{seconds * 1e3:>8.0f}{shares[who]:>11.0%}{seconds / times['torchq']:>15.2f}"
            print(f"  {who:<22}{figures}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="least time spent on a search")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep converted models")
    parser.add_argument(
        "--audio",
        type=Path,
        help="a mono WAV file of 15 to 30 s of English. Without one, Whisper hears tones, and its "
        "agreement means little",
    )
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)
    print(f"{machine()}, CTranslate2 {ctranslate2.__version__}")
    with TemporaryDirectory() as temporary:
        for name in options.models:
            measure(name, (options.keep or Path(temporary)) / name, options)


if __name__ == "__main__":
    main()
