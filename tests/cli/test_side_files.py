"""The files that `quantize` and `convert` carry over beside the weights."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.utils import filter_repo_objects
from other_tools import byte_tokenizer
from tiny_transformers import build

from torchq._cli import side_files
from torchq._cli.main import main
from torchq.transformers import load

pytestmark = pytest.mark.xdist_group("transformers")

CARRIED = """
    .gitattributes LICENSE README.md modules.json modeling_own.py sparse_linear.pt notes[1].txt
    1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors 3_Dense/pytorch_model.bin
""".split()  # noqa: SIM905
LEFT = """
    pytorch_model.bin tf_model.h5 rust_model.ot consolidated.safetensors optimizer.pt model.gguf
    onnx/model.onnx onnx/vocab.txt openvino/openvino_model.xml original/consolidated.00.pth
    2_Dense/pytorch_model.bin checkpoint-5/trainer_state.json quant_config.json
    .env .git/config .cache/huggingface/note __pycache__/own.pyc
""".split()  # noqa: SIM905
WRITTEN = {"config.json", "model.safetensors"}


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def others_in(folder):
    return {name: data for name, data in contents(folder).items() if name not in WRITTEN}


def add(names):
    for name in names:
        Path("float", name).parent.mkdir(parents=True, exist_ok=True)
        Path("float", name).write_text(json.dumps({"name": name}))


def quantize(source, out, *options):
    main(["quantize", source, "--out", out, "--test-windows", "0", *options])


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (build("llama", vocab_size=600), byte_tokenizer()):
        part.save_pretrained("float")
    # Saving would indent the first, and refuse the second.
    tokenizer = Path("float/tokenizer.json")
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_bytes())))
    Path("float/generation_config.json").write_text('{"temperature": 0.5}')
    add(CARRIED)
    return others_in("float")


@pytest.mark.parametrize("format", ["torchq", "compressed-tensors"])
def test_all_but_the_weights_is_carried_unchanged(expected, format, capsys):
    add(name for name in LEFT if name != "quant_config.json")
    quantize("float", "out", "--format", format)
    assert others_in("out") == expected
    assert "onnx/, openvino/, optimizer.pt, original/" in capsys.readouterr().err
    main(["convert", "out", "--out", "again"])
    assert others_in("again") == expected
    assert load("again").lm_head.weight.shape == (600, 64)


def test_a_result_inside_the_source_holds_no_earlier_one(expected):
    for out in ("float/small/a", "float/small/b"):
        quantize("float", out)
        assert others_in(out) == expected


def test_links_of_the_hubs_cache_become_files(expected):
    snapshot, blobs = Path("hub/models--a--b/snapshots/1"), Path("hub/models--a--b/blobs")
    blobs.mkdir(parents=True)
    for number, (name, data) in enumerate(contents("float").items()):
        (blobs / str(number)).write_bytes(data)
        (link := snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blobs / str(number), link.parent))
    quantize(str(snapshot), "out")
    assert others_in("out") == expected and not any(p.is_symlink() for p in Path("out").rglob("*"))


def test_a_link_to_elsewhere_is_named_and_not_copied(expected, capsys):
    Path("private").write_text("secret")
    add([".git/config"])
    Path("float/tokenizer.json").rename("shared.json")
    links = {"a": "../private", "b": ".git/config", "c": ".", "d": "d", "e": "absent"}
    for name, target in (links | {"tokenizer.json": "../shared.json"}).items():
        Path("float", name).symlink_to(target)
    os.mkfifo("float/f")
    quantize("float", "out")
    assert others_in("out").keys() == expected.keys()
    assert capsys.readouterr().err.count("is left out, since") == 7


def test_only_what_is_carried_is_downloaded(expected, monkeypatch):
    add(LEFT)

    def download(model, name):
        Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(Path("float", name), Path("cache", name))

    def snapshot(model, dry_run=False, allow_patterns=None):
        names = list(filter_repo_objects(contents("float"), allow_patterns=allow_patterns))
        if dry_run:
            return [SimpleNamespace(filename=name) for name in names]
        for name in names:
            download(model, name)
        return "cache"

    monkeypatch.setattr(side_files, "snapshot_download", snapshot)
    monkeypatch.setattr(side_files, "hf_hub_download", download)
    side_files.side_files("someone/model").copy_to(Path("out"))
    assert contents("out") == expected
    assert contents("cache").keys() == {*expected, "config.json"}


def test_a_model_with_an_adapter_is_refused(expected):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(build("llama", vocab_size=600), config).save_pretrained("float")
    with pytest.raises(SystemExit, match="has an adapter; merge it"):
        quantize("float", "out")
