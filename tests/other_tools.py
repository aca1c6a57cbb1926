"""What the tests of other formats share: tiny tokenizers, llama.cpp, and checks of a load."""

import functools
import json
import re
import shutil
import subprocess
from pydoc_data.topics import topics

import numpy
import pytest
import torch
from tiny_decoders import error, fused, hf, served, text
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import torchq
from torchq._models.slots import quantized_layers, slots_of

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-debug"), reason="llama.cpp's programs are not on the PATH"
)
VOCABULARY = 608
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
CORPUS = [topics["objects"], *["It'S  12345 or  7,\n/ camelCase café 日本語\n\n"] * 30]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT_2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def splitting_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])


def trained(backend, **options):
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(special_tokens=specials, show_progress=False, **options)
    backend.train_from_iterator(CORPUS, trainer)
    return json.loads(backend.to_str())


def wrapped(fields):
    backend = Tokenizer.from_str(json.dumps(fields))
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **roles
    )
    tokenizer.add_tokens("<think>")
    return tokenizer


@functools.cache
def byte_merges():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = BYTES
    fields = trained(backend, vocab_size=600, initial_alphabet=BYTES.alphabet(), max_token_length=4)
    return json.dumps(fields)


def byte_tokenizer(split=GPT_2, ignore_merges=False):
    """Its merges cross the borders of words, so that a wrong split gives other tokens."""
    backend = Tokenizer.from_str(byte_merges())
    backend.pre_tokenizer = split
    fields = json.loads(backend.to_str())
    fields["model"]["ignore_merges"] = ignore_merges
    return wrapped(fields)


def piece_tokenizer(adds_a_space, has_every_merge=True):
    """Is like Llama 2's, or without the space like Gemma's.

    One that was converted from SentencePiece has a merge for every way to cut a token in two.
    """
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    trained(backend, vocab_size=340)
    backend.pre_tokenizer = None
    steps = [normalizers.Prepend("▁")] * adds_a_space + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    fields = json.loads(backend.to_str())
    if has_every_merge:
        known = fields["model"]["vocab"]
        cuts = ([token[:n], token[n:]] for token in known for n in range(1, len(token)))
        fields["model"]["merges"] = [pair for pair in cuts if set(pair) <= known.keys()]
    fields["model"]["vocab"] |= {f"<0x{byte:02X}>": 340 + byte for byte in range(256)}
    return wrapped(fields)


def llama_cpp(program, *arguments, log=False):
    """Returns what the program prints, or else its log."""
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return (done.stderr if log else done.stdout).decode(errors="replace")


def last_words_of_llama_cpp(program, *arguments, ending):
    """Runs it again if need be, since a program may exit before its logger has caught up."""
    outputs = (llama_cpp(program, *arguments) for _ in range(20))
    return next(each for each in outputs if re.search(ending, each))


def logits_in_llama_cpp(path, prompt, context=0):
    """Returns the prompt's tokens, and the logits after them. A context of 0 is the file's own."""
    folder = path.with_suffix("")
    exact = "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "-c", context, "--no-warmup"
    saving = "--save-logits", "--logits-output-dir", folder
    llama_cpp("debug", "-m", path, "-p", prompt, *exact, *saving)
    tokens = numpy.fromfile(folder / f"llamacpp-{path.stem}-tokens.bin", numpy.int32)
    logits = numpy.fromfile(folder / f"llamacpp-{path.stem}.bin", numpy.float32)
    return torch.tensor(tokens).long()[None], torch.tensor(logits)


def weights_of(model):
    """Returns the values of every parameter, with those of the quantized layers decoded."""
    found = {name: each.detach() for name, each in model.named_parameters(remove_duplicate=False)}
    for name, layer in quantized_layers(model).items():
        found |= {f"{name}.{slot.name}": slot.decoded_weight() for slot in slots_of(layer)}
    return found


@torch.no_grad()
def assert_is_ordinary(model, folder, tolerance=1e-3):
    """A loaded model computes by its decoded weights, saves as torchq's own, and fuses."""
    x = text(2, 24)
    expected = model(x).logits
    model.save_pretrained(folder)
    again = torchq.transformers.load(folder)
    assert torch.equal(again(x).logits, expected)
    with served():
        assert error(fused(model)(x).logits, expected) < tolerance
        assert error(model(x[:1, :1]).logits, expected[:1, :1]) < tolerance
    assert error(torchq.dequantize_model(again)(x).logits, expected) < tolerance
