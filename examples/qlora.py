"""Fine-tunes a 4-bit language model as a classifier with LoRA, merges it, and ships it.

    python -m examples.qlora --out classifier

It needs transformers, peft and accelerate. The model is a name on the Hugging Face Hub, or a
folder, and must have Llama's layout.
"""

import argparse
import itertools
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import torchq
from torchq.transformers import TorchQConfig

# A made-up task, so that there is no data to download: tell what a sentence is about.
TOPICS = {
    "food": "soup bread cheese apples rice pasta salad butter honey beans noodles pancakes",
    "animals": "dogs horses owls tigers rabbits whales foxes geese camels otters wolves frogs",
    "weather": "rain snow fog thunder hail wind frost sunshine clouds storms drizzle sleet",
}
SENTENCES = ["We talked about {}.", "She wrote of {} today.", "I like {}.", "He asked about {}."]


def make_data(tokenizer: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns examples to train on, and examples to test on whose key words training never sees."""
    train, test = [], []
    for label, words in enumerate(TOPICS.values()):
        for (index, word), sentence in itertools.product(enumerate(words.split()), SENTENCES):
            example = {**tokenizer(sentence.format(word)), "labels": label}
            (train if index < 9 else test).append(example)
    random.Random(0).shuffle(train)
    return train, test


def quantize_with_offloading(name: str, out: Path) -> None:
    """Quantizes a model whose last block doesn't fit in memory, and saves it whole."""
    count = transformers.AutoConfig.from_pretrained(name).num_hidden_layers
    parts = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys([*parts, *(f"model.layers.{i}" for i in range(count))], "cpu")
    device_map[f"model.layers.{count - 1}"] = "disk"
    model = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=TorchQConfig("nf4"), device_map=device_map
    )
    model.save_pretrained(out)
    floating = sum(parameter.ndim > 1 for parameter in model.parameters())
    size = torchq.report(model).bytes_after / 1e6
    print(f"With a block on disk: {size:.1f} MB, and {floating} matrices left floating")


def train(name: str, tokenizer: Any, examples: list[dict[str, Any]], options: Any) -> Any:
    """Trains adapters and a new head. The checkpoint has no such head, so it stays floating."""
    model = AutoModelForSequenceClassification.from_pretrained(
        name,
        quantization_config=TorchQConfig("nf4"),
        id2label=dict(enumerate(TOPICS)),
        pad_token_id=tokenizer.pad_token_id,
    )
    model = peft.prepare_model_for_kbit_training(model)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", lora_alpha=16)
    model = peft.get_peft_model(model, lora)
    arguments = transformers.TrainingArguments(
        output_dir=str(options.out / "training"),
        max_steps=options.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=12,
        save_strategy="no",
        use_cpu=True,
    )
    transformers.Trainer(
        model, arguments, train_dataset=examples, processing_class=tokenizer
    ).train()
    return model.eval()


def logits_of(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return model(**batch).logits


def reloaded_logits(folders: list[Path], batch: dict[str, torch.Tensor]) -> list[list[Any]]:
    """Runs in a new process, which knows the models only by their folders."""
    models = map(AutoModelForSequenceClassification.from_pretrained, folders)
    return [logits_of(model, batch).tolist() for model in models]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args(arguments)
    transformers.set_seed(0)
    quantize_with_offloading(options.model, options.out / "language-model")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    examples, held_out = make_data(tokenizer)
    batch = dict(tokenizer.pad(held_out, return_tensors="pt"))
    labels = batch.pop("labels")
    model = train(options.model, tokenizer, examples, options)
    trained = logits_of(model, batch)

    # Codes can't take the adapters' small changes, so the weights are decoded first.
    model = torchq.dequantize_model(model).merge_and_unload()
    model.save_pretrained(options.out / "merged")
    torchq.quantize_model(model, "int8").save_pretrained(options.out / "shipped")
    tokenizer.save_pretrained(options.out / "shipped")

    folders = [options.out / "merged", options.out / "shipped"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        merged, shipped = map(
            torch.tensor, process.submit(reloaded_logits, folders, batch).result()
        )
    for title, logits in (("trained", trained), ("merged", merged), ("shipped", shipped)):
        accuracy = (logits.argmax(1) == labels).float().mean()
        error = (logits - trained).norm() / trained.norm()
        print(f"{title:8} accuracy {accuracy:6.1%}, logits within {error:.1e} of the trained ones")


if __name__ == "__main__":
    main()
