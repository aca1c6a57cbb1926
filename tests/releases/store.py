"""Stores what the installed release writes, for every later one to open.

Run it once for each release, with that release installed and `tests` on the import path. Run it
from this folder, so that no file records a longer path:

    python store.py VERSION
"""

import copy
import json
import sys
import zipfile
from pathlib import Path

import peft
import public_interface
import torch
import transformers
from released_models import (
    PRETRAINED,
    RECIPES,
    STATIC,
    Assorted,
    adapted,
    classifier,
    prepared,
    quantized,
    tokens,
)
from safetensors.torch import save_file

import torchq
from torchq.distributed import QuantizedGradients, make_shardable
from torchq.transformers import TorchQConfig


def trained(name):
    model = prepared(name)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for step in range(6):
        if name == "static" and step == 3:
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


def store_models(folder, outputs):
    for name in RECIPES:
        for stage, model in (("quantized", quantized(name)), ("prepared", trained(name))):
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
                    program = torch.export.export(model, (tokens(),))
                    # The second holds the leaves that the public ops stand for.
                    for form, each in (
                        ("program", program),
                        ("leaves", program.run_decompositions({})),
                    ):
                        save_program(each, folder / f"{stem}.{form}.pt2")


def store_pretrained(folder, outputs):
    for name, (kind, options) in PRETRAINED.items():
        kind = getattr(transformers, kind)
        model = torchq.quantize_model(kind(kind.config_class(**options)).eval(), "int4")
        outputs[name] = model(tokens()).logits.detach()
        model.save_pretrained(folder / name)
        if name != "mixtral":
            torch.save(model, folder / f"{name}.pickle.pt")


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
    for store in (store_models, store_pretrained, store_objects, store_classifier, store_adapted):
        store(folder, outputs)
    save_file(outputs, folder / "outputs.safetensors")
    interface = public_interface.describe()
    lines = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in interface.pop("names").items())
    names = ',\n "names": {\n' + ",\n".join(lines) + "\n }\n}\n"
    (folder / "interface.json").write_text(json.dumps(interface, indent=1)[:-2] + names)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
