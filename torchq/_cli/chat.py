"""The command line's `chat`."""

import argparse
import sys
import time
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from transformers import StopStringCriteria

from torchq._cli.opening import open_model, processor_of, session_for
from torchq._cli.terminal import notice
from torchq._integrations.transformers.fusing.batching.session import Request, Session
from torchq._integrations.transformers.fusing.decoder import fuse_decoder

_STEP_SECONDS = 0.03


def chat(options: argparse.Namespace) -> None:
    session, model = session_for(options), open_model(options)
    processor = processor_of(options.model, needed_by="a chat")
    if not (model.can_generate() and getattr(processor, "chat_template", None)):
        raise ValueError(f"{options.model} has no chat template; try an instruction-tuned model")
    session.traits(fuse_decoder(model))
    notice("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D ends it.")
    start = [_message(processor, "system", options.system)] if options.system else []
    messages = start
    while (line := _read_line()) is not None:
        if line.strip() == "/clear":
            messages = start
        elif line.strip():
            asked = [*messages, _message(processor, "user", line)]
            try:
                answer = _answer(session, model, processor, asked)
                messages = [*asked, _message(processor, "assistant", answer)]
            except (ValueError, TemplateError) as error:
                notice(f"That can't be answered: {error}. /clear starts afresh.")


def _read_line() -> str | None:
    with suppress(EOFError):
        return input("> " if sys.stdin.isatty() else "")
    return None


def _message(processor: Any, role: str, text: str) -> dict[str, Any]:
    text.encode()  # This names a byte that is not text, which a tokenizer wouldn't.
    takes_parts = hasattr(processor, "tokenizer")
    return {"role": role, "content": [{"type": "text", "text": text}] if takes_parts else text}


def _answer(session: Session, model: Any, processor: Any, messages: list[dict[str, Any]]) -> str:
    """Prints the answer as it is made, and returns as much as there was before any Ctrl-C."""
    prompt = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )["input_ids"]
    tokenizer = getattr(processor, "tokenizer", processor)
    stops = model.generation_config.stop_strings
    criteria = [StopStringCriteria(tokenizer, stops)] if stops else []
    stream, text = DecodeStream(skip_special_tokens=True), ""
    start, times = time.perf_counter(), []
    session.add(request := Request(model, {"input_ids": prompt, "stopping_criteria": criteria}))
    try:
        while session.is_busy:
            for _, tokens, _, error in session.step(_STEP_SECONDS):
                if error is not None:
                    raise error
                times += [time.perf_counter()] * len(tokens)
                piece = "".join(
                    stream.step(tokenizer.backend_tokenizer, each) or "" for each in tokens
                )
                text += piece
                print(piece.replace("\t", "    "), end="", flush=True)
    except KeyboardInterrupt as interruption:
        # A kill or a hang-up has the signal's number.
        if interruption.args:
            raise
    finally:
        session.cancel(request)
    print(flush=True)
    if len(times) > 1:
        speed = (len(times) - 1) / (times[-1] - times[0])
        wait = times[0] - start
        notice(f"[{len(times)} tokens, {speed:.1f} a second, the first in {wait:.2f} s]")
    return text
