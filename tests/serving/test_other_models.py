"""`torchq serve` with images, sounds and embeddings, and `torchq chat`."""

import asyncio
import base64
import io
import socket
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers as hf
from other_tools import byte_tokenizer
from PIL import Image
from sentence_transformers import SentenceTransformer
from servers import save_chat_model, serving
from tiny_media import llava, whisper
from tokenizers import Tokenizer, decoders, models

import torchq
from torchq._cli.main import main
from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.batching.session import Session
from torchq._serving.embedding import Embedder, EmbeddingSettings
from torchq._serving.generating import Generator
from torchq._serving.worker import Worker
from torchq.transformers import TorchQConfig, fuse_decoder, load


def saved(folder, *parts):
    for each in parts:
        each.save_pretrained(folder)
    return str(folder)


def opened(name):
    return fuse_decoder(load(name, quantization_config=TorchQConfig()))


def data_url(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_an_image_is_seen_and_never_fetched_or_opened(tmp_path):
    model, processor = llava()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.generation_config.suppress_tokens = [1, 2, 7]
    name = saved(tmp_path, model, processor)
    model, images = opened(name), [Image.new("RGB", (9, 8), each) for each in ("red", "blue")]
    images[0].save(tmp_path / "local.png")

    def expected(image):
        chat = [{"role": "user", "content": [{"type": "image", "image": image}]}]
        inputs = processor.apply_chat_template(
            chat, tokenize=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=20)[0, -20:]
        return processor.decode(tokens, skip_special_tokens=True)

    with serving(name) as client, socket.create_server(("127.0.0.1", 0)) as other:

        def describe(url):
            chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            found = client.chat.completions.create(model=name, messages=chat, max_tokens=20)
            return found.choices[0].message.content

        texts = [describe(data_url(each)) for each in images]
        assert texts == list(map(expected, images)) and texts[0] != texts[1]
        for url, cause in {
            f"http://127.0.0.1:{other.getsockname()[1]}/a.png": "must be a data: URL",
            str(tmp_path / "local.png"): "must be a data: URL",
            data_url(images[0], "TIFF"): "can't be read",
            data_url(images[0])[:-40]: "can't be read",
            data_url(Image.new("1", (8000, 8000))): "pixels in all",
        }.items():
            with pytest.raises(openai.BadRequestError, match=cause):
                describe(url)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


def test_a_sound_is_transcribed(tmp_path):
    model, processor = whisper()
    model.generation_config.update(suppress_tokens=[0, 1, 2, 7], begin_suppress_tokens=None)
    name, sound = saved(tmp_path, model, processor), np.sin(np.arange(12000) / 9, dtype="f")
    inputs = processor(sound, sampling_rate=16000, return_tensors="pt")
    wanted = processor.decode(opened(name).generate(**inputs)[0], skip_special_tokens=True)
    soundfile.write(file := io.BytesIO(), np.stack([sound] * 2, 1), 16000, "FLOAT", format="WAV")
    with serving(name) as client:
        create = client.audio.transcriptions.create
        assert wanted and create(model=name, file=file.getvalue()).text == wanted
        assert create(model=name, file=file.getvalue(), response_format="text") == wanted
        for change, cause in [
            ({"file": b"not a sound"}, "must be WAV"),
            ({"language": "fr"}, "language"),
            ({"response_format": "srt"}, "response_format"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                create(**{"model": name, "file": file.getvalue()} | change)


def saved_encoder(folder):
    (tokenizer := byte_tokenizer()).add_special_tokens({"pad_token": "<pad>"})
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    config = hf.BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=32, **sizes
    )
    return saved(folder, hf.BertModel(config), tokenizer)


def test_an_encoder_gives_the_embeddings_of_sentence_transformers(tmp_path):
    name, texts = saved_encoder(tmp_path), ["a", "a longer text"]
    model = torchq.quantize_model(SentenceTransformer(name))
    wanted = model.encode(texts, normalize_embeddings=True)
    with serving(name) as client:
        for options in ({}, {"encoding_format": "float"}):
            found = client.embeddings.create(model=name, input=texts, **options)
            np.testing.assert_allclose([each.embedding for each in found.data], wanted, atol=5e-3)
        (short,) = client.embeddings.create(model=name, input="a", dimensions=8).data
        assert len(short.embedding) == 8 and np.linalg.norm(short.embedding) == pytest.approx(1)
        with pytest.raises(openai.BadRequestError, match=r"input 1 has \d+ tokens.* takes 32"):
            client.embeddings.create(model=name, input=["a", "a b " * 40])
        with pytest.raises(openai.BadRequestError, match="served at /v1/embeddings"):
            client.completions.create(model=name, prompt="a")


def test_an_embedders_own_prompt_counts_towards_its_limit(tmp_path):
    model = SentenceTransformer(
        saved_encoder(tmp_path), prompts={"q": "a b " * 5}, default_prompt_name="q"
    )
    settings = EmbeddingSettings.of({"input": "a b " * 6})
    assert len(model.tokenizer(settings.input)["input_ids"]) < model.max_seq_length
    with pytest.raises(ValueError, match="takes 32"):
        asyncio.run(Embedder("model", model, Worker(Session())).embed(settings))


def test_a_completion_keeps_the_space_that_starts_it(tmp_path):
    save_chat_model(tmp_path)
    words = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    words.decoder = decoders.Metaspace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words)
    generator = Generator("model", opened(tmp_path), tokenizer, Worker(Session()))
    settings = {"max_new_tokens": 2, "eos_token_id": None, "sequence_bias": {(1,): 100.0}}
    answer = generator.generate_non_streaming({"input_ids": torch.tensor([[0]])}, settings)
    assert asyncio.run(answer)[0] == " b b"


def test_a_request_is_dropped_when_its_task_ends(tmp_path):
    tokenizer, worker = save_chat_model(tmp_path), Worker(Session())
    generator = Generator("model", opened(tmp_path), tokenizer, worker)
    settings = {"max_new_tokens": 500, "eos_token_id": None}

    async def handle():
        return generator.generate_streaming({"input_ids": torch.tensor([[5, 6]])}, settings)[1]

    async def leave():
        # Nothing runs until the client has left.
        worker.submit((gate := Future()).result)
        answer = await asyncio.create_task(handle())
        await asyncio.sleep(0)
        gate.set_result(None)
        is_busy = await asyncio.wrap_future(worker.submit(lambda: worker.session.is_busy))
        return is_busy, answer.tokens

    assert asyncio.run(leave()) == (False, [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--adapter", "nameless"], "NAME=PATH"),
        (["--adapter", "a=./missing"], "can't use the adapter ./missing"),
        (["--cache-size", "much"], "--cache-size must be like"),
        (["--cache-size", "1kB"], "--cache-size"),
        (["--port", "70000"], "can't listen on port 70000"),
    ],
)
def test_a_bad_option_is_named(tmp_path, options, cause):
    save_chat_model(tmp_path)
    with pytest.raises(SystemExit, match=cause):
        main(["serve", str(tmp_path), "--port", "0", *options])


def test_a_chat_keeps_its_cache_between_turns(tmp_path, monkeypatch, capsys):
    tokenizer, read, real = save_chat_model(tmp_path), [], internals.prefill
    hf.GenerationConfig(eos_token_id=list(range(0, len(tokenizer), 9))).save_pretrained(tmp_path)

    def counted(model, tokens, config, arguments):
        read.append(arguments[internals.cache_argument(model)].get_seq_length())
        return real(model, tokens, config, arguments)

    monkeypatch.setattr(internals, "prefill", counted)
    lines = ["hello " * 20, "more", "a b " * 400, "/clear", "hello " * 20]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    main(["chat", str(tmp_path)])
    printed, notices = capsys.readouterr()
    chat = [{"role": "user", "content": lines[0]}]
    prompt = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    assert read[-3] == 0 and read[-2] >= prompt.shape[1]
    wanted = opened(tmp_path).generate(prompt, max_length=512)[0, prompt.shape[1] :]
    first, second, third = printed.partition(answer := tokenizer.decode(wanted) + "\n")
    assert (first, second) == ("", answer) and third.endswith(answer) and third != answer
    assert "a second" in notices and "context holds 512" in notices


def test_a_chat_needs_a_template_and_takes_no_recipe_for_a_quantized_model(tmp_path):
    save_chat_model(tmp_path, template=None)
    with pytest.raises(SystemExit, match="no chat template"):
        main(["chat", str(tmp_path)])
    opened(tmp_path).save_pretrained(folder := Path(tmp_path, "quantized"))
    with pytest.raises(SystemExit, match="already quantized"):
        main(["chat", str(folder), "--recipe", "int4"])
