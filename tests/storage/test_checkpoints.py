"""save and load."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same_bits
from tiny_models import (
    RECIPES,
    LanguageModel,
    Mixed,
    quantized_mixed,
    quantized_names,
    relative_error,
    rewrite_checkpoint,
    snapshot,
    tokens,
)
from tiny_transformers import build
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchq
from torchq._storage import files

SAVED = Path(__file__).parent / "saved"


def on_meta(make=Mixed, *arguments):
    with torch.device("meta"):
        return make(*arguments)


@pytest.fixture
def path(tmp_path):
    torchq.save(quantized_mixed("int4"), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_refused(model, path, message):
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        torchq.load(model, path)
    assert snapshot(model) == before


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("make", [Mixed, on_meta, lambda: quantized_mixed("static")])
def test_a_loaded_model_is_the_saved_one(device, recipe, make, path):
    model, x = quantized_mixed(recipe).to(device), tokens(device=device)
    model.gain += 1
    torchq.save(model, path)
    loaded = torchq.load(make(), path, device=device)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same_bits(loaded(x), model(x))
    assert loaded.head.matrix is loaded.embedding.matrix
    assert str(torchq.report(loaded)) == str(torchq.report(model))


@pytest.mark.parametrize("recipe", [*RECIPES, "folded"])
def test_files_of_format_1_open_whole(recipe):
    """These files are never written again: every release must read them."""
    model = torchq.load(on_meta(), SAVED / "format1" / f"{recipe}.safetensors")
    expected = load_file(SAVED / "format1" / "expected.safetensors")
    weights = [model.get_submodule(name).matrix.values() for name in quantized_names(model)]
    signs = [torch.arange(w.numel()).view(w.shape) % 7 - 3 for w in weights]
    sums = torch.stack([(w.double() * sign).sum() for w, sign in zip(weights, signs, strict=True)])
    torch.testing.assert_close(sums, expected[f"{recipe}.sums"], rtol=0, atol=1e-10)
    # A last bit's difference in one layer can move the next layer's input by a step.
    assert relative_error(model(tokens()), expected[f"{recipe}.output"]) < 2e-3


def test_a_meta_model_never_has_its_float_weights(tmp_path):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    sizes, path = [], tmp_path / "model"
    torchq.save(torchq.quantize_model(LanguageModel(), "int4"), path)
    with Watching():
        model = torchq.load(on_meta(LanguageModel), path)
    assert 0 < max(sizes) <= 64 * 96 / 32
    assert path.stat().st_size < torchq.report(model).bytes_after + 3000


def test_float_ties_dtypes_and_frozen_parameters_are_kept(path):
    model = torchq.quantize_model(LanguageModel(), skip="head")
    torchq.save(model, path)
    loaded = torchq.load(on_meta(LanguageModel).bfloat16().requires_grad_(False), path)
    assert loaded.head.weight is loaded.embedding.weight
    assert not any(p.requires_grad for p in loaded.parameters())
    assert_same_bits(loaded(tokens()), model.bfloat16()(tokens()))


def test_views_and_shared_modules_are_saved(path):
    def make():
        layer, whole = nn.Linear(8, 8), torch.randn(4, 4)
        model = nn.Sequential(layer, layer)
        for i, view in enumerate([whole, whole.T, whole[1:], whole[:0], whole[:0]]):
            model.register_buffer(f"view{i}", view)
        model.register_buffer("twin", layer.bias.data)
        return model

    model = torchq.quantize_model(make())
    torchq.save(model, path)
    loaded = torchq.load(make(), path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert [name for name, _ in loaded.named_parameters()] == ["0.bias"]


def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("No space left on device")

    before = path.read_bytes()
    with pytest.raises(ValueError, match="meta device"):
        torchq.save(on_meta(), path)
    monkeypatch.setattr(files, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        torchq.save(Mixed(), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_over_a_file_keeps_its_links_and_permissions(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    torchq.save(quantized_mixed("nf4"), link)
    assert torchq.load(Mixed(), path).narrow.weight.qtype == "nf4"
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("kept", [0, 5, 100, -1000, -1])
def test_a_file_that_is_cut_short(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(Mixed(), path, "cut short")


def test_files_of_other_kinds(path):
    rewrite_checkpoint(path, lambda tensors, fields: fields.update(format=4, layers="changed"))
    assert_refused(Mixed(), path, "newer format 4.*upgrade")
    save_file({"weight": torch.ones(1)}, path)
    assert_refused(Mixed(), path, "not a torchq checkpoint")
    torch.save(Mixed().state_dict(), path)
    assert_refused(Mixed(), path, "not a safetensors file")
    for call in (torchq.load, torchq.save):
        with pytest.raises(IsADirectoryError, match="is a folder"):
            call(Mixed(), path.parent)
        with pytest.raises(FileNotFoundError, match="absent"):
            call(Mixed(), path.parent / "absent" / "model")


@pytest.mark.parametrize(
    ("name", "layer", "message"),
    [
        ("narrow", nn.Linear(64, 17), r"'narrow' is \[16, 64\] there, and \[17, 64\] here"),
        ("narrow", nn.Linear(64, 16, bias=False), "such as 'narrow.bias'"),
        ("narrow", nn.Embedding(16, 64), "a Linear there"),
        ("narrow", None, "no layer 'narrow'"),
        ("line", nn.Conv1d(20, 32, 4), r"'line' is \[32, 16, 5\] there"),
        ("attention", nn.Linear(1, 1), "not an nn.MultiheadAttention"),
        ("norm", nn.BatchNorm2d(5), r"'norm.weight' is \[4\] there"),
        ("spare", nn.Linear(1, 1), "lacks 2 .* 'spare.weight'"),
    ],
)
def test_a_file_from_another_model(path, name, layer, message):
    model = Mixed()
    setattr(model, name, layer)
    assert_refused(model, path, f"another model: .*{message}")


@pytest.mark.parametrize("recipe", ["folded", "nvfp4", "static"])
def test_damage_is_refused_or_harmless(recipe, path):
    junk = [None, -1, 0, 2**70, 1.5, "", "int3", [], [0], [2**40, 2**40], ["int8", 0, 0], {}, True]
    rng, model, refused = random.Random(0), quantized_mixed(recipe), 0

    def damage(tensors, fields):
        if rng.random() < 0.6:
            holder = rng.choice([fields, fields["aliases"], *fields["layers"].values()])
            holder[rng.choice(list(holder))] = rng.choice(junk)
        else:
            name = rng.choice([n for n in tensors if "matrix" in n or "input_scale" in n])
            part = tensors.pop(name)
            forms = [part.flatten()[1:], part.long(), part.double(), part.flatten().repeat(2)]
            tensors.update(rng.choice([{}, *({name: form} for form in forms)]))

    for _ in range(100):
        torchq.save(model, path)
        rewrite_checkpoint(path, damage)
        try:
            loaded = torchq.load(on_meta(), path)
        except ValueError as error:
            assert str(error).startswith("torchq: ")
            refused += 1
        else:
            assert loaded(tokens()).isfinite().all()
    assert refused > 70


def test_every_changed_bit_is_found(path):
    torchq.save(torchq.quantize_model(nn.Sequential(nn.Linear(32, 2)), "int4"), path)
    whole = path.read_bytes()
    for position in range(len(whole)):
        changed = bytearray(whole)
        changed[position] ^= 1 << position % 8
        path.write_bytes(changed)
        with pytest.raises(ValueError, match=r"damaged|cut short|newer format|not a torchq"):
            torchq.load(on_meta(lambda: nn.Sequential(nn.Linear(32, 2))), path)


def flip_a_bit(path, name):
    data = bytearray(path.read_bytes())
    size = int.from_bytes(data[:8], "little")
    data[8 + size + json.loads(data[8 : 8 + size])[name]["data_offsets"][0]] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["narrow.matrix.scale", "narrow.matrix.codes", "norm.weight"])
def test_a_changed_tensor_is_named(path, name):
    flip_a_bit(path, name)
    assert_refused(Mixed(), path, f"{name}' is damaged")


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.matrix.scale", "model.norm.weight"])
def test_transformers_finds_a_changed_or_lost_tensor_in_any_shard(name, tmp_path):
    model = torchq.quantize_model(build("llama"), "int4")
    model.save_pretrained(tmp_path, max_shard_size=10_000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 1
    flip_a_bit(shard := tmp_path / index[name], name)
    with pytest.raises(ValueError, match=f"{name}' is damaged"):
        type(model).from_pretrained(tmp_path)
    with safe_open(shard, "pt") as file:
        metadata = file.metadata()
    save_file({n: x.clone() for n, x in load_file(shard).items() if n != name}, shard, metadata)
    with pytest.raises(ValueError, match="is damaged"):
        type(model).from_pretrained(tmp_path)


def test_a_file_with_another_grouping(path):
    torchq.save(torchq.quantize_model(nn.ConvTranspose1d(32, 16, 3, groups=2)), path)
    assert_refused(nn.ConvTranspose1d(16, 16, 3), path, "groups=2 there, and 1 here")


def test_saving_leaves_the_tensors_resizable(path):
    torchq.save(model := nn.Linear(4, 4), path)
    assert model.weight.untyped_storage().resizable()


def test_a_model_that_was_loaded_in_inference_mode_trains(path):
    with torch.inference_mode():
        model = torchq.load(on_meta(), path)
    model(tokens()).sum().backward()
    assert model.norm.weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    "view",
    [torch.arange(6.0)[::2][1:2], torch.tensor(2.0).expand(1), torch.tensor([1 + 2j]).conj()],
)
def test_a_buffer_that_is_an_odd_view_round_trips(view, tmp_path):
    source, target = torch.nn.Linear(64, 8), torch.nn.Linear(64, 8)
    source.register_buffer("view", view)
    target.register_buffer("view", torch.zeros(1, dtype=view.dtype))
    torchq.save(torchq.quantize_model(source), tmp_path / "layer.safetensors")
    assert torch.equal(torchq.load(target, tmp_path / "layer.safetensors").view, view)
