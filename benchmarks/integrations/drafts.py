"""What an assistant and prompt lookup gain over plain decoding, for SmolLM2-1.7B's greedy answers.

Time counts from the first new token. Each prompt is answered both ways in turn, to the same text.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import torchq
from benchmarks.model_cases import CASES
from benchmarks.ops.cpu import machine
from benchmarks.token_rates import Clock
from torchq.transformers import fuse_decoder

QUESTIONS = [
    "Explain how vaccines train the immune system.",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for a simple tomato soup.",
    "Write a short poem about the sea in winter.",
    "What caused the fall of the Western Roman Empire?",
    "A train covers 180 km in two and a half hours. Work out its speed, step by step.",
    "Draft a polite email that asks a landlord to repair a heater.",
    "What is the difference between a process and a thread?",
    "Plan a weekend in Lisbon for someone who likes museums.",
    "Tell a bedtime story about a fox who is afraid of the dark.",
    "How does compound interest work?",
    "Write an SQL query for the five customers who spent the most, and explain it.",
    "List some ways to sleep better.",
    "Why is the sky blue?",
    "Summarize the plot of Hamlet.",
    "Give arguments for and against working from home.",
    "How do I repot a houseplant?",
    "Describe a JSON format for a library's books, with an example.",
    "Suggest a training plan for a first 5 km run.",
    "Explain offside in football to a child.",
]
EDITS = {
    "pass": "Repeat this text exactly, but write 'instruction' wherever it says 'statement'.",
    "break": "Correct any mistakes of spelling in this text, and give all of it back.",
    "truth": "Quote the first two paragraphs of this text word for word.",
    "while": "Copy this text, with each use of 'expression' changed to 'condition'.",
}


def answer(model: Any, inputs: Any, count: int, **options: Any) -> tuple[torch.Tensor, int, float]:
    clock = Clock()
    text = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, streamer=clock, **options
    )
    return text, len(clock.times) - 1, clock.times[-1] - clock.times[0]


def compare(case: str, model: Any, prompts: list[Any], count: int, **options: Any) -> None:
    answer(model, prompts[0], count, **options)
    tokens, plain, drafted = 0, [], []
    for inputs in prompts:
        expected, steps, seconds = answer(model, inputs, count, prompt_lookup_num_tokens=0)
        text, _, with_drafts = answer(model, inputs, count, **options)
        if not torch.equal(text, expected):
            raise AssertionError(f"drafts changed a text, in the case of {case}")
        tokens += steps
        plain.append(seconds)
        drafted.append(with_drafts)
    gains = [a / b for a, b in zip(plain, drafted, strict=True)]
    print(
        f"  {case}: {sum(plain) / sum(drafted):.2f}x {tokens / sum(plain):.1f} tokens a second, "
        f"from {min(gains):.2f}x to {max(gains):.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["int8", "int4"])
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(2)
    names = CASES["smollm2-1.7b"].name, CASES["smollm2"].name
    tokenizer = transformers.AutoTokenizer.from_pretrained(names[0])

    def chat(text: str) -> Any:
        turns = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")

    questions = list(map(chat, QUESTIONS))
    edits = [chat(f"{request}\n\n{topics[name][:900]}") for name, request in EDITS.items()]
    print(machine())
    for recipe in options.recipes:
        floating = map(transformers.AutoModelForCausalLM.from_pretrained, names)
        model, assistant = (
            fuse_decoder(torchq.quantize_model(each, recipe, progress=False)) for each in floating
        )
        print(recipe)
        compare(
            "chat, with an assistant", model, questions, options.tokens, assistant_model=assistant
        )
        compare("chat, by default", model, questions, options.tokens)
        compare("editing, by default", model, edits, 2 * options.tokens)


if __name__ == "__main__":
    main()
