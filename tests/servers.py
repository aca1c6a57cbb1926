"""Runs `torchq serve` on this machine's loopback, and makes tiny models for it."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openai
import torch
import transformers as hf
from other_tools import byte_tokenizer
from tokenizers import decoders

import torchq

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}{{ m.name }}: {{ m.content }}\n{% endfor %}assistant:"
)
CALL = '<call>{"name": "weather", "arguments": {"city": "Oslo"}}</call>'
HALF = '<call>{"name": "wea'
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant:",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


def save_chat_model(folder, template=TEMPLATE):
    """Its tokens are words, so that any text of its own is valid. One of them is a tool call."""
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([CALL, HALF])
    tokenizer.chat_template, tokenizer.response_template = template, RESPONSE_TEMPLATE
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    config = hf.LlamaConfig(
        **sizes, **ids, num_hidden_layers=2, max_position_embeddings=512, initializer_range=0.2
    )
    model = hf.LlamaForCausalLM(config)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    with torch.no_grad():
        model.lm_head.weight[
            [not text.strip().isalpha() or not text.isascii() for text in texts]
        ] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


@contextmanager
def serving(*arguments):
    """Gives a client of a new server."""
    command = [sys.executable, "-m", "torchq", "serve", *map(str, arguments), "--port", "0"]
    root = Path(torchq.__file__).parents[1]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            yield openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=120)
            assert server.poll() is None
        finally:
            server.kill()
