"""Held-out accuracy on scikit-learn's digits with 2-bit weights, without training and with it."""

import argparse
import copy
from statistics import mean

import torch

import torchq
from examples.digits_task import accuracy, network, split_digits, train

RECIPES = {
    "int2": torchq.Recipe.of("int2"),
    "2 bits per channel": torchq.Recipe(
        torchq.Weights("int2"), torchq.Activations(static="minmax")
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    images, held_out, labels, answers = split_digits()
    scores: dict[str, list[float]] = {}

    def score(name: str, model: torch.nn.Module) -> None:
        scores.setdefault(name, []).append(accuracy(model, held_out, answers))

    for seed in range(options.seeds):
        torch.manual_seed(seed)
        train(source := network(options.width), images, labels, 40)
        score("float32", source)
        for name, recipe in RECIPES.items():
            batches = [images] if recipe.cpu_activations.static else None
            plain = torchq.Recipe(recipe.weights, recipe.cpu_activations, gptq=False)
            model = torchq.quantize_model(copy.deepcopy(source), plain, calibration=batches)
            score(f"{name}, without training", model)
            for scales in ("data", "average", "learned"):
                model = torchq.prepare_qat(copy.deepcopy(source), recipe, weight_scales=scales)
                train(model, images, labels)
                score(f"{name}, trained, {scales} scales", torchq.convert(model))
    for name, each in scores.items():
        print(f"{name:<45}{mean(each):>7.1%}   from {min(each):.1%} to {max(each):.1%}")


if __name__ == "__main__":
    main()
