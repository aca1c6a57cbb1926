"""Whatever a release stored still opens whole, and whatever it offered can still be called.

Each folder here was written by its release, through store.py, and is never written again.
"""

import functools
import json
import pickle
import re
import zipfile
from pathlib import Path

import peft
import public_interface
import pytest
import torch
import transformers
from packaging.version import Version
from released_models import (
    PRETRAINED,
    STATIC,
    Assorted,
    Extended,
    Scaled,
    adapted,
    classifier,
    extended,
    prepared,
    quantized,
    tokens,
)
from safetensors.torch import load_file
from tiny_decoders import served
from tiny_models import relative_error
from torch import nn
from torch.testing import assert_close

import torchq
import torchq.transformers

FIRST, SECOND = RELEASES = [Path(__file__).parent / version for version in ("0.1.0", "0.2.0")]
pytestmark = pytest.mark.filterwarnings("ignore:torchq.*stay floating")
BUILDERS = {"quantized": quantized, "prepared": prepared}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def stored(*patterns):
    found = [[path for release in RELEASES for path in release.glob(each)] for each in patterns]
    assert all(found)
    paths = sorted(path for group in found for path in group)
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


def stem_of(path):
    return path.name.partition(".")[0]


@functools.cache
def outputs_of(release):
    return load_file(release / "outputs.safetensors")


def assert_gives(model, release, name, bound=2e-3):
    with torch.no_grad():
        output = model(tokens())
    # A last bit's difference in one layer can move the next layer's input by a step.
    assert relative_error(getattr(output, "logits", output), outputs_of(release)[name]) < bound


def unpickled_transformer(path):
    holds_kernels = path.parent == SECOND and stem_of(path) in ("mixtral", "fused")
    if holds_kernels and Version(transformers.__version__).release < (5, 27):
        pytest.skip("the pickle holds objects of transformers 5.27, which older ones can't read")
    return torch.load(path, weights_only=False)


def architecture_of(stem):
    return Extended() if stem.startswith("extended") else Assorted()


def assert_whole(model, release, stem):
    """Checks that the model runs, and converts or saves, as it did when it was stored."""
    assert_gives(model.eval(), release, stem)
    empty = architecture_of(stem).eval()
    if "prepared" in stem:
        stem = stem.replace("prepared", "converted")
        assert_gives(torchq.convert(model), release, stem)
    if isinstance(model, Assorted):
        floating = nn.EmbeddingBag, nn.GRU, nn.ConvTranspose1d
        covered = torchq.nn.EmbeddingBag, torchq.nn.GRU, torchq.nn.ConvTranspose1d
        classes = tuple(map(type, (model.bag, model.recurrent, model.widen)))
        assert classes == (floating if release == FIRST else covered)
        assert model.head.matrix is model.embedding.matrix
    torchq.save(model, "again.safetensors")
    assert_gives(torchq.load(empty, "again.safetensors"), release, stem)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@stored("*.state.pt")
@pytest.mark.parametrize("copy", [lambda state: state, dict], ids=["whole", "items"])
def test_a_state_dict_loads_into_todays_model_of_the_same_recipe(path, copy):
    if stem_of(path).startswith("extended"):
        model = extended(*stem_of(path).split("_")[1:])
    else:
        stage, recipe = stem_of(path).split("-")
        model = BUILDERS[stage](recipe)
    model.load_state_dict(copy(torch.load(path)))
    assert_whole(model, path.parent, stem_of(path))


@stored("quantized-*.pickle.pt", "prepared-*.pickle.pt", "extended_*.pickle.pt")
def test_a_pickled_model(path):
    model = torch.load(path, weights_only=False)
    if hasattr(torch.jit, "script") and isinstance(model, Assorted):
        assert_gives(torch.jit.script(model), path.parent, stem_of(path), bound=0.01)
    assert_whole(model, path.parent, stem_of(path))


@stored("quantized-*.safetensors", "extended_*.safetensors")
def test_a_checkpoint(path):
    model = torchq.load(architecture_of(path.name), path)
    assert_whole(model, path.parent, stem_of(path))


@pytest.mark.torchscript
@stored("*.script.pt")
def test_a_torchscript_file(path):
    assert_gives(torch.jit.load(path), path.parent, stem_of(path))


@stored("*.pt2")
def test_an_exported_program(path):
    assert_gives(torch.export.load(path).module(), path.parent, stem_of(path))


def test_the_stored_programs_hold_the_leaves():
    programs = map(torch.export.load, SECOND.glob("*.leaves.pt2"))
    targets = {str(node.target) for program in programs for node in program.graph.nodes}
    leaves = ["linear", "convolution", "convolution_nd", "recur", "expert_linear", "requantize"]
    leaves += ["quantize", "dequantize", "fake_quantize", "quantize_dynamic", "quantize_blocks"]
    leaves += ["quantize_range", "dequantize_range"]
    assert [leaf for leaf in leaves if f"torchq._{leaf}.default" not in targets] == []


@stored(*PRETRAINED, "mixed", "reordered")
def test_a_folder_of_save_pretrained(path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, problems = load(path, output_loading_info=True)
    assert not any(problems.values())
    assert_gives(model, path.parent, path.name)
    model.save_pretrained("again")
    assert_gives(load("again"), path.parent, path.name)


@stored(*(f"{name}.pickle.pt" for name in PRETRAINED))
def test_a_pickled_model_of_transformers(path):
    model, expected = unpickled_transformer(path), (path.parent, stem_of(path))
    assert_gives(model, *expected)
    assert model.dtype == torch.float32
    model.save_pretrained("again")
    assert_gives(type(model).from_pretrained("again"), *expected)
    model.dequantize().save_pretrained("floating")
    assert_gives(type(model).from_pretrained("floating"), *expected, bound=0.02)


def test_a_pickled_decoder_is_still_fused():
    model = unpickled_transformer(SECOND / "fused.pickle.pt")
    with served(True):
        assert_gives(model, SECOND, "fused")


@each_release
def test_a_state_dict_with_a_new_head(release):
    model = classifier(release / "gpt2-float")
    model.load_state_dict(torch.load(release / "classifier.pt"))
    assert isinstance(model.score, torchq.nn.Linear) == (release == FIRST)
    assert_gives(model, release, "classifier")


@each_release
@pytest.mark.parametrize("case", ["copy", "quantized", "prepared"])
def test_a_state_dict_with_adapters(release, case):
    model, state = adapted(case), torch.load(release / f"adapted_{case}.pt")
    model.load_state_dict(state)
    loaded = {k: v for k, v in model.state_dict().items() if not k.endswith("._extra_state")}
    torch.testing.assert_close(loaded, state, rtol=0, atol=0, check_dtype=False)
    # A prepared layer that takes its scales from the data leaves no trace in a state dict. Such an
    # adapter of release 1 gets its weights, but is no longer rounded to int8.
    bound = 0.01 if (release, case) == (FIRST, "prepared") else 2e-3
    assert_gives(model, release, f"adapted_{case}", bound)


@stored("adapted_pickle_*.pt")
def test_a_pickled_model_with_adapters(path):
    model = torch.load(path, weights_only=False)
    assert_gives(model, path.parent, stem_of(path))
    model.load_state_dict(model.state_dict())
    torch.save(model, "again.pt")
    assert_gives(torch.load("again.pt", weights_only=False), path.parent, stem_of(path))


def test_an_adapter_whose_head_was_quantized():
    base = classifier(FIRST / "gpt2-float")
    with pytest.warns(UserWarning, match="holds 'base_model.model.score' as codes"):
        model = peft.PeftModel.from_pretrained(base, FIRST / "adapter")
    assert_gives(model, FIRST, "adapter")
    # Decoding changes only the rounding of the inputs.
    assert_gives(torchq.dequantize_model(model).merge_and_unload(), FIRST, "adapter", bound=0.02)


def test_the_same_adapter_through_transformers():
    model = classifier(FIRST / "gpt2-float")
    with pytest.warns(UserWarning, match="holds 'score' as codes"):
        model.load_adapter(str(FIRST / "adapter"))
    assert_gives(model, FIRST, "adapter")


def test_an_adapter_with_a_floating_head():
    model = peft.PeftModel.from_pretrained(classifier(SECOND / "gpt2-float"), SECOND / "adapter")
    assert_gives(model, SECOND, "adapter")


@each_release
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_a_prepared_model(release):
    from torch.distributed import checkpoint

    checkpoint.save(torch.load(release / "prepared-static.state.pt"), checkpoint_id="saved")
    model = prepared("static")
    stored = checkpoint.FileSystemReader("saved").read_metadata().state_dict_metadata
    state = {name: tensor for name, tensor in model.state_dict().items() if name in stored}
    checkpoint.load(state, checkpoint_id="saved")
    model.load_state_dict(state)
    assert_whole(model, release, "prepared-static")


@each_release
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_a_quantized_model(release):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    checkpoint.save(torch.load(release / "quantized-int4.state.pt"), checkpoint_id="saved")
    dcp_to_torch_save("saved", "state.pt")
    model = quantized("int4")
    model.load_state_dict(torch.load("state.pt"))
    assert_whole(model, release, "quantized-int4")


@each_release
def test_a_state_dict_of_another_recipe_is_refused(release):
    with pytest.raises(RuntimeError, match="qtype is 'uint4' there, and 'int8' here"):
        quantized("int8").load_state_dict(torch.load(release / "quantized-int4.state.pt"))


@pytest.mark.parametrize("order", [1, -1])
def test_layers_that_are_tied_to_one_that_release_1_left_floating(order):
    def build():
        table, head = Scaled(10, 32), nn.Linear(32, 10)
        head.weight = table.weight
        return nn.ModuleDict([("table", table), ("head", head)][::order])

    stored, model = build(), torchq.quantize_model(build())
    with pytest.warns(UserWarning, match="floating again"):
        model.load_state_dict(stored.state_dict())
    assert model.head.weight is model.table.weight
    torch.testing.assert_close(model.state_dict(), stored.state_dict(), rtol=0, atol=0)


def test_todays_pickles_name_no_migration():
    models = [extended("quantized", "int4"), *map(adapted, ["copy", "quantized", "prepared"])]
    for model in models:
        pickled = pickle.dumps(model)
        assert b"_migrations" not in pickled and b"newly_covered" not in pickled
        assert_close(pickle.loads(pickled)(tokens()), model(tokens()), rtol=0, atol=0)


@each_release
def test_other_pickled_objects(release):
    objects = torch.load(release / "objects.pickle.pt", weights_only=False)
    assert objects["recipe"] == STATIC
    assert objects["config"].to_dict() == {"quant_method": "torchq"}
    assert objects["quantizer"].quantize(torch.tensor([1.0])).int_repr().tolist() == [5]
    assert f"{9 if release == FIRST else 12} of 13 layers quantized" in str(objects["report"])
    assert objects["gradients"].bytes_sent == 0
    assert_gives(objects["shardable"], release, "shardable")


@each_release
def test_no_stored_file_names_a_local_path(release):
    for path in (path for path in release.rglob("*") if path.is_file()):
        texts = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                texts += map(archive.read, archive.namelist())
        assert not re.search(rb"/(work|tmp|root|home)/|site-packages", b"".join(texts)), path.name


def takes_every_call(new, old):
    """Whether the new parameters accept each call that the old ones did, with the same meaning."""
    # A parameter that every old call had to give may gain a default.
    required = [p[:2] for p in old if p[2] is None]
    new = [[*p[:2], None] if p[:2] in required else p for p in new]
    positional = [p for p in old if p[1].startswith("POSITIONAL")]
    added = [p for p in new if p not in old and not p[1].startswith("VAR")]
    return (
        new[: len(positional)] == positional
        and all(p in new for p in old)
        and all(default is not None for _, _, default in added)
    )


def test_the_comparison_of_signatures_tells_a_break_from_an_addition():
    first, second = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    old, optional = [first, second], ["c", "KEYWORD_ONLY", "None"]
    assert takes_every_call([*old, optional], old)
    assert takes_every_call([[*first[:2], "None"], second], old)
    for new in (
        [first],
        [second, first],
        [first, [*second[:2], "2"]],
        [first, [*second[:2], None]],
        [*old, [*optional[:2], None]],
    ):
        assert not takes_every_call(new, old)


@pytest.fixture(scope="module")
def interface():
    return public_interface.describe()


@pytest.fixture(scope="module")
def released():
    """The last release kept all that the ones before it offered."""
    return json.loads((RELEASES[-1] / "interface.json").read_text())


def test_every_released_name_takes_the_same_calls(interface, released):
    today = interface["names"]
    assert [name for name in released["names"] if name not in today] == []
    callables = {name: old for name, old in released["names"].items() if old is not None}
    # CHANGELOG.md has this one break: the first argument took torch's name.
    for name in ("quantize_per_tensor", "quantize_per_channel", "quantize_per_tensor_dynamic"):
        callables[f"torchq.{name}"][0][0] = "input"
    # A default's text lacks the fields that its class has gained, so it is built again.
    for parameter in callables["torchq.Recipe"]:
        parameter[2] = repr(eval(parameter[2], {"Weights": torchq.Weights, "torch": torch}))
    assert [name for name, old in callables.items() if not takes_every_call(today[name], old)] == []


def test_every_released_schema_takes_the_same_calls(interface, released):
    schemas = list(map(torch._C.parse_schema, interface["schemas"]))
    today = {(schema.name, schema.overload_name): schema for schema in schemas}
    for old in map(torch._C.parse_schema, released["schemas"]):
        assert today[old.name, old.overload_name].is_backward_compatible_with(old), old


def test_every_released_flag_is_there(interface, released):
    for command, flags in released["flags"].items():
        assert set(flags) <= set(interface["flags"][command])
