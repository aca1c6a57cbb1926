"""What saving and loading do about odd paths, permissions, full disks and damage."""

import copy
import errno
import os
import pickle
import resource
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from tiny_models import Mixed, quantized_mixed, rewrite_checkpoint

import torchq
from torchq._storage.atomic import replacing_in

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def path():
    """A checkpoint in a folder that every user may write to, which pytest's own is not."""
    with TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        torchq.save(quantized_mixed("int4"), path := Path(folder, "model.safetensors"))
        # The imports that loading needs may be where only this user can read them.
        torchq.load(Mixed(), path)
        yield path


@contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("call", [torchq.save, torchq.load])
def test_a_pipe_is_refused_and_stays(call, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe is a pipe"):
        call(Mixed(), pipe)
    assert pipe.is_fifo()


def test_a_read_only_file_stays(path):
    before = path.read_bytes()
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only") as caught:
        torchq.save(Mixed(), path)
    assert caught.value.filename == str(path) and path.read_bytes() == before


@needs_root
def test_another_users_file_is_refused_unless_they_allow_it(path):
    model, before = quantized_mixed("int2"), path.read_bytes()
    with without_privileges(), pytest.raises(PermissionError):
        torchq.save(model, path)
    assert path.read_bytes() == before
    path.chmod(0o666)
    with without_privileges():
        torchq.save(model, path)
    assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (0, 0o666)
    assert torchq.load(Mixed(), path).narrow.weight.qtype == "uint2"


@needs_root
def test_root_leaves_a_file_to_its_owner(path):
    os.chown(path, NOBODY, NOBODY)
    path.chmod(0o640)
    torchq.save(Mixed(), path)
    found = path.stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (NOBODY, NOBODY, 0o640)


def test_a_lack_of_permission_names_the_users_path(path):
    model, other = Mixed(), path.with_name("other")
    path.chmod(0)
    path.parent.chmod(0o555)
    for call, target in [(torchq.load, path), (torchq.save, other)]:
        with without_privileges(), pytest.raises(PermissionError) as caught:
            call(model, target)
        assert caught.value.filename == str(target)


def test_a_write_that_fails_is_the_systems_error(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            torchq.save(Mixed(), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors, fields: fields["aliases"].update({"norm.weight": "norm.bias"}),
        lambda tensors, fields: fields["aliases"].update(a="b", b="a"),
        lambda tensors, fields: tensors.update({"norm.weight": tensors["norm.weight"].int()}),
        lambda tensors, fields: tensors.update({"narrow.bias": tensors["narrow.bias"].bool()}),
        lambda tensors, fields: fields["layers"]["narrow"].update(block_size=[2**63]),
        lambda tensors, fields: fields["layers"]["narrow"].update(axis=2**63, block_size=None),
        lambda tensors, fields: fields["layers"]["narrow"].update(cpu_activations=["int8", 2**63]),
        lambda tensors, fields: fields["layers"]["narrow"].update(
            cpu_activations=["int8", 32, 2**63]
        ),
    ],
)
def test_damage_is_found_at_load(path, damage):
    rewrite_checkpoint(path, damage)
    with pytest.raises(ValueError, match="damaged"):
        torchq.load(Mixed(), path)


def test_transformers_finds_integers_in_place_of_floats(tmp_path):
    from tiny_transformers import build

    model = torchq.quantize_model(build("llama"))
    model.save_pretrained(tmp_path)
    name = "model.norm.weight"
    rewrite_checkpoint(
        tmp_path / "model.safetensors",
        lambda tensors, _: tensors.update({name: tensors[name].int()}),
    )
    with pytest.raises(ValueError, match=f"{name}' is damaged"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("scale", [None, torch.ones(3), "1"])
def test_a_pickle_with_no_scale_or_a_wrong_one_is_damaged(scale):
    weight = torchq.quantize(torch.randn(4, 64), block_size=32)
    rebuild, (state, *others) = weight.__reduce_ex__(2)
    with pytest.raises(ValueError, match="damaged"):
        rebuild(state | {"scale": scale}, *others)
    layer = torchq.nn.Linear(weight)
    copy.deepcopy(layer)
    layer.matrix._buffers["scale"] = scale
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(pickle.dumps(layer))


def test_a_pickled_quantizer_with_no_scale_is_damaged():
    quantizer = torchq.Quantizer(0.5)
    del quantizer.scale
    with pytest.raises(ValueError, match="damaged: it has no scale"):
        pickle.loads(pickle.dumps(quantizer))


@pytest.mark.parametrize("shard_size", ["1GB", "20kB"])
def test_a_model_is_always_saved_as_the_same_bytes(shard_size, tmp_path):
    from tiny_transformers import build

    model, contents = torchq.quantize_model(build("llama")), set()
    # The order that this guards against is one of two, at random.
    for _ in range(10):
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
        contents.add(tuple(file.read_bytes() for file in sorted(tmp_path.iterdir())))
    assert len(contents) == 1


def test_no_file_is_replaced_if_another_has_no_place(tmp_path):
    for name in ("config", "pooling"):
        (tmp_path / name).write_text("former")
    with pytest.raises(FileExistsError), replacing_in(tmp_path) as drafts:
        (drafts / "pooling").mkdir()
        for name in ("config", "pooling/config"):
            (drafts / name).write_text("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["former", "former"]
