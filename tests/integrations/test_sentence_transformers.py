"""Models of sentence-transformers are quantized, fused, saved and loaded again."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from other_tools import byte_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import torchq
from torchq._runtime.fused import forwards_in
from torchq._runtime.programs import ProgramPlan

TEXTS = ["a", "a somewhat longer text", "two words", "the longest text of them all, by far"]


def saved_bert(folder, kind):
    (tokenizer := byte_tokenizer()).add_special_tokens({"pad_token": "<pad>"})
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    ids = {"vocab_size": len(tokenizer), "num_labels": 1, "initializer_range": 0.1}
    kind(hf.BertConfig(num_hidden_layers=2, **sizes, **ids)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def embedder(folder, has_dense=False):
    model = SentenceTransformer(saved_bert(folder, hf.BertModel))
    return model.append(modules.Dense(64, 32)) if has_dense else model


def run(model):
    if isinstance(model, CrossEncoder):
        return model.predict([(TEXTS[0], each) for each in TEXTS])
    return model.encode(TEXTS)


@pytest.mark.parametrize("recipe", ["int8", "rot6"])
@pytest.mark.parametrize(
    "build",
    [
        embedder,
        lambda folder: embedder(folder, has_dense=True),
        lambda folder: CrossEncoder(saved_bert(folder, hf.BertForSequenceClassification)),
    ],
    ids=["embedder", "dense", "cross-encoder"],
)
def test_a_fused_model_encodes_saves_and_loads(tmp_path, build, recipe):
    model = build(tmp_path / "float")
    exact, expected = run(model), run(torchq.quantize_model(model, recipe))
    fused = torchq.fuse(model)
    np.testing.assert_allclose(run(fused), expected, atol=0.03)
    np.testing.assert_allclose(expected, exact, atol=0.1)
    assert any(forward.graphs for forward in forwards_in(fused))
    fused.save_pretrained(str(tmp_path / "saved"))
    again = type(model)(str(tmp_path / "saved"))
    assert torchq.report(again).bytes_after < 0.6 * torchq.report(again).bytes_before
    # A dense layer comes back with the values of its codes, and no longer rounds its input.
    np.testing.assert_allclose(run(again), expected, rtol=0, atol=0.01 * (len(again) > 2))


def test_a_static_embedding_saves_and_loads(tmp_path):
    table = modules.StaticEmbedding(byte_tokenizer().backend_tokenizer, embedding_dim=64)
    model = torchq.quantize_model(SentenceTransformer(modules=[table]))
    model.save_pretrained(str(tmp_path))
    assert isinstance(table.embedding, torchq.nn.EmbeddingBag)
    np.testing.assert_allclose(run(SentenceTransformer(str(tmp_path))), run(model), atol=1e-5)


def test_a_text_has_the_same_embedding_in_any_batch(tmp_path):
    fused = torchq.fuse(torchq.quantize_model(embedder(tmp_path)))
    alone = torch.cat([fused.encode([each], convert_to_tensor=True) for each in TEXTS])
    torch.testing.assert_close(fused.encode(TEXTS, convert_to_tensor=True), alone)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken", "cross-encoder"])
def test_nothing_is_spent_on_padding(tmp_path, pooling):
    if pooling == "cross-encoder":
        model = CrossEncoder(saved_bert(tmp_path, hf.BertForSequenceClassification))
    else:
        model = embedder(tmp_path)
        model[1] = modules.Pooling(64, pooling)
    fused = torchq.fuse(torchq.quantize_model(model))
    with mock.patch.object(
        ProgramPlan, "build", autospec=True, side_effect=ProgramPlan.build
    ) as built:
        np.testing.assert_allclose(run(fused), run(model), atol=0.03)
    _, gates = max(
        (call.args for call in built.call_args_list), key=lambda each: len(each[0].steps)
    )
    assert gates is not None


def test_the_states_of_tokens_can_still_be_asked_for(tmp_path):
    model = torchq.quantize_model(embedder(tmp_path))
    run(fused := torchq.fuse(model))
    found, expected = (
        each.encode(TEXTS, output_value="token_embeddings") for each in (fused, model)
    )
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0)
