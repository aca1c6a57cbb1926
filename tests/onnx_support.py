"""Runs exported files in ONNX Runtime, and joins small models so that one export serves all."""

from collections import Counter

import onnx
import onnxruntime
import torch
from torch import nn


class Branches(nn.Module):
    """Gives each of its inputs to a model of its own."""

    def __init__(self, *models):
        super().__init__()
        self.models = nn.ModuleList(models)
        self.eval()

    def forward(self, *inputs):
        return [model(x) for model, x in zip(self.models, inputs, strict=True)]


class Session:
    """Calls a file as if it were a module. `operators` counts what the runtime settled on."""

    def __init__(self, path, **settings):
        onnx.checker.check_model(path, full_check=True)
        options, final = onnxruntime.SessionOptions(), path.with_name("final.onnx")
        options.optimized_model_filepath, options.log_severity_level = str(final), 3
        for name, value in settings.items():
            options.add_session_config_entry(f"session.{name}", value)
        self.session = onnxruntime.InferenceSession(path, options)
        graph = onnx.load(final, load_external_data=False).graph
        self.operators = Counter(node.op_type for node in graph.node)

    def __call__(self, *inputs):
        names = [each.name for each in self.session.get_inputs()]
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(result) for result in self.session.run(None, feed)]


def bell_shaped(model):
    """Gives the weights the distribution of trained ones, in place of torch's uniform one."""
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model
