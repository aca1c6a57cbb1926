"""Stores what the installed release writes, for every later one to open.

Run it once for each release, with that release installed and `tests` on the import path. Run it
from this folder, so that no file records a longer path:

    python store.py VERSION
"""

import copy
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import peft
import public_interface
import torch
import transformers
from packed_layers import PATH as PACKED_LAYERS
from released_models import (
    PRESETS,
    PRETRAINED,
    RECIPES,
    SIZES,
    STATIC,
    TEXT,
    Assorted,
    Ops,
    adapted,
    classifier,
    extended,
    prepared,
    quantized,
    tokens,
)
from safetensors.torch import load_file, save_file

import torchq
from torchq.distributed import QuantizedGradients, make_shardable
from torchq.transformers import TorchQConfig, fuse_decoder, load


def trained(model, *, freezes=False):
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for step in range(6):
        if freezes and step == 3:
            torchq.freeze_ranges(model)
        optimizer.zero_grad()
        model(tokens()).sin().mean().backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def save_script(model, path):
    """Leaves out the records for debugging, which hold the paths of source files."""
    torch.jit.save(model, path)
    with zipfile.ZipFile(path) as archive:
        kept = {n: archive.read(n) for n in archive.namelist() if not n.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in kept.items():
            archive.writestr(name, data)


def save_program(program, path):
    """Leaves out the stack traces, which hold the paths of source files."""
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


def save_programs(model, folder, stem):
    """Saves a program of public ops, and one of the leaves that they stand for."""
    program = torch.export.export(model, (tokens(),))
    save_program(program, folder / f"{stem}.program.pt2")
    save_program(program.run_decompositions(), folder / f"{stem}.leaves.pt2")


def store_models(folder, outputs):
    for name in RECIPES:
        in_training = trained(prepared(name), freezes=name == "static")
        for stage, model in (("quantized", quantized(name)), ("prepared", in_training)):
            stem = f"{stage}-{name}"
            torch.save(model.state_dict(), folder / f"{stem}.state.pt")
            torch.save(model, folder / f"{stem}.pickle.pt")
            with torch.no_grad():
                outputs[stem] = model(tokens())
                if stage == "prepared":
                    outputs[f"converted-{name}"] = torchq.convert(copy.deepcopy(model))(tokens())
                else:
                    torchq.save(model, folder / f"{stem}.safetensors")
                if name in ("int4", "static"):
                    save_script(torch.jit.script(model), folder / f"{stem}.script.pt")
                if name == "int4":
                    save_programs(model, folder, stem)


def store_extended(folder, outputs):
    """Stores a checkpoint of each preset, and every other form for a few of them."""
    for name in PRESETS:
        model, stem = extended("quantized", name), f"extended_quantized_{name}"
        outputs[stem] = model(tokens()).detach()
        torchq.save(model, folder / f"{stem}.safetensors")
        if name in ("int8-static", "int5", "w4a16"):
            torch.save(model.state_dict(), folder / f"{stem}.state.pt")
            torch.save(model, folder / f"{stem}.pickle.pt")
        if name == "int8-static":
            with torch.no_grad():
                save_script(torch.jit.trace(model, tokens()), folder / f"{stem}.script.pt")
                save_programs(model, folder, stem)
    model, stem = trained(extended("prepared", "int8-static")), "extended_prepared_int8-static"
    torch.save(model.state_dict(), folder / f"{stem}.state.pt")
    torch.save(model, folder / f"{stem}.pickle.pt")
    outputs[stem] = model(tokens()).detach()
    outputs[stem.replace("prepared", "converted")] = torchq.convert(model)(tokens()).detach()
    outputs["ops"] = Ops()(tokens())
    save_programs(Ops(), folder, "ops")


def store_pretrained(folder, outputs):
    for name, (kind, options) in PRETRAINED.items():
        kind = getattr(transformers, kind)
        model = torchq.quantize_model(kind(kind.config_class(**options)).eval(), "int4")
        outputs[name] = model(tokens()).logits.detach()
        model.save_pretrained(folder / name)
        torch.save(model, folder / f"{name}.pickle.pt")
        if name == "mixtral":
            with torch.no_grad():
                save_programs(Logits(model), folder, name)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def llama():
    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **TEXT)).eval()


@torch.no_grad()
def store_decoders(folder, outputs):
    """Stores a fused decoder, a mix of widths, and a model whose inputs GPTQ has reordered."""
    model = fuse_decoder(torchq.quantize_model(llama(), "int4"), cache="int8")
    outputs["fused"] = model(tokens()).logits
    torch.save(model, folder / "fused.pickle.pt")

    model = torchq.quantize_model(llama(), calibration=[tokens()], max_bytes=27_000)
    outputs["mixed"] = model(tokens()).logits
    model.save_pretrained(folder / "mixed", max_shard_size=12_000)

    with tempfile.TemporaryDirectory() as theirs:
        model = llama()
        model.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
        model.config.save_pretrained(theirs)
        tensors, layer = model.state_dict(), "model.layers.0.mlp.down_proj"
        del tensors[f"{layer}.weight"]
        for name, tensor in load_file(PACKED_LAYERS).items():
            if name.startswith("v1-4-scattered."):
                tensors[name.replace("v1-4-scattered", layer)] = tensor
        save_file(tensors, f"{theirs}/model.safetensors")
        model = load(theirs, dtype="float32", architectures=["LlamaForCausalLM"])
    outputs["reordered"] = model(tokens()).logits
    model.save_pretrained(folder / "reordered")


def store_classifier(folder, outputs):
    """Stores a model with a new head, and an adapter that PEFT made for it."""
    kind, options = PRETRAINED["gpt2"]
    kind = getattr(transformers, kind)
    kind(kind.config_class(**options)).save_pretrained(folder / "gpt2-float")
    model = classifier(folder / "gpt2-float")
    outputs["classifier"] = model(tokens()).logits.detach()
    torch.save(model.state_dict(), folder / "classifier.pt")
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    outputs["adapter"] = adapted(tokens()).logits.detach()
    adapted.save_pretrained(folder / "adapter")
    (folder / "adapter" / "README.md").unlink()


def store_adapted(folder, outputs):
    for case in ("copy", "quantized", "prepared"):
        model = adapted(case)
        outputs[f"adapted_{case}"] = model(tokens()).detach()
        torch.save(model.state_dict(), folder / f"adapted_{case}.pt")


def store_adapted_pickles(folder, outputs):
    """Stores the models that hold hooks and classes of ours among those of other libraries."""
    for case in ("copy", "quantized", "prepared"):
        model = adapted(case)
        outputs[f"adapted_pickle_{case}"] = model(tokens()).detach()
        torch.save(model, folder / f"adapted_pickle_{case}.pickle.pt")


def store_objects(folder, outputs):
    source = Assorted().eval()
    model = torchq.quantize_model(copy.deepcopy(source))
    outputs["shardable"] = model(tokens()).detach()
    objects = {
        "recipe": STATIC,
        "config": TorchQConfig("nf4", skip="lm_head"),
        "quantizer": torchq.Quantizer(0.5, 3, "uint4"),
        "report": torchq.report(model, source),
        "gradients": QuantizedGradients("int4"),
        "shardable": make_shardable(model),
    }
    torch.save(objects, folder / "objects.pickle.pt")


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    outputs = {}
    for store in (
        *(store_models, store_extended, store_pretrained, store_decoders),
        *(store_objects, store_classifier, store_adapted, store_adapted_pickles),
    ):
        store(folder, outputs)
    save_file(outputs, folder / "outputs.safetensors")
    interface = public_interface.describe()
    lines = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in interface.pop("names").items())
    names = ',\n "names": {\n' + ",\n".join(lines) + "\n }\n}\n"
    (folder / "interface.json").write_text(json.dumps(interface, indent=1)[:-2] + names)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
