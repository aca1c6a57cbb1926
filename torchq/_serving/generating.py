"""A model that generates, as transformers' handlers expect to find it."""

import asyncio
from typing import Any, cast

from fastapi import HTTPException
from transformers.cli.serving import utils
from transformers.cli.serving.model_manager import ModelLoader
from transformers.utils.chat_parsing import ResponseParser

from torchq._integrations.transformers.fusing.batching.session import Request, Update
from torchq._serving.stop_strings import StopFilter
from torchq._serving.worker import Worker
from torchq._text import size_text

_CONTEXT_TOKENS = 8


class Generator:
    """Stands in for their `EngineClient`, which would load the model anew in another process."""

    use_cb = False

    def __init__(self, name: str, model: Any, processor: Any, worker: Worker) -> None:
        self.model_id, self.model, self.processor, self.worker = name, model, processor, worker
        self.model_config, self.generation_config = model.config, model.generation_config
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.modality = (
            ModelLoader.get_model_modality(model.config, processor) or utils.Modality.LLM
        )
        self.traits = worker.submit(lambda: worker.session.traits(model)).result()
        self.most_tokens = self.traits.most_tokens(worker.session.cache_bytes)
        if not self.most_tokens:
            least = size_text(self.traits.bytes_for(1))
            raise ValueError(f"--cache-size must be at least {least} for this model")
        self.most_prompt_tokens = min(self.most_tokens, self.traits.most_prompt_tokens)
        self.most_characters = self.most_prompt_tokens * max(map(len, self.tokenizer.get_vocab()))
        self.vocabulary = model.config.get_text_config().vocab_size

    def generate_streaming(
        self, inputs: Any, settings: dict[str, Any], **_: Any
    ) -> tuple["asyncio.Queue[Any]", "Answer"]:
        answer = Answer(self, inputs, settings)
        return answer.queue, answer

    async def generate_non_streaming(
        self, inputs: Any, settings: dict[str, Any]
    ) -> tuple[str, int, list[int]]:
        answer = Answer(self, inputs, settings)
        return "".join(await answer.whole()), utils.prompt_length(inputs), answer.tokens

    def parser_for(self, prompt: list[int], tools: list[Any]) -> Any:
        """Returns what finds a chat's reasoning, and its calls if there are tools to call."""
        template = utils.get_response_template(self.processor, self.model_config)
        if template is None:
            return None
        fields = {k: v for k, v in template["fields"].items() if tools or k != "tool_calls"}
        own = template | {"fields": fields}
        return ResponseParser(own, prefix=prompt, tools=tools or None, tokenizer=self.tokenizer)


class Answer:
    """Runs one request, and puts its text into a queue as their `Detokenizer` does.

    The handlers tell by the settings' `max_new_tokens` whether an answer was cut short, so this
    keeps that true. The settings of a chat have its `tools`.
    """

    def __init__(self, owner: Generator, inputs: Any, settings: dict[str, Any]) -> None:
        self.queue: asyncio.Queue[Any] = asyncio.Queue()
        self.tokens: list[int] = []
        self._worker, self._settings = owner.worker, settings
        size, length = owner.worker.session.cache_bytes, utils.prompt_length(inputs)
        wanted = settings["max_new_tokens"]
        settings["max_new_tokens"] = owner.traits.room_for_answer(size, length, wanted)
        given = {name: value for name, value in settings.items() if value is not None}
        self._filter = StopFilter(given.pop("stop_strings", ()))
        seed, tools = given.pop("seed", None), given.pop("tools", None)
        prompt = inputs["input_ids"][0].tolist()
        parser = None if tools is None else owner.parser_for(prompt, tools)
        self._request = Request(owner.model, {**inputs, **given}, seed)
        self._items: asyncio.Queue[Any] = asyncio.Queue()
        self._text = utils.Detokenizer(owner.tokenizer.backend_tokenizer, self._items, parser)
        if tools is None and not owner.model_config.is_encoder_decoder:
            # Some tokenizers drop the space that starts a text, but this one follows its prompt.
            for token in prompt[-_CONTEXT_TOKENS:]:
                self._text.put_token(token)
            while not self._items.empty():
                self._items.get_nowait()
        self._worker.add(self._request, self._take)
        # The task ends with the response, even if the client leaves before that has begun.
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: self.cancel())

    @property
    def total_tokens(self) -> int:
        return len(self.tokens)

    def cancel(self) -> None:
        self._worker.cancel(self._request)

    async def whole(self) -> list[Any]:
        """Returns its pieces of text, its reasoning and its calls, once it has ended."""
        items = []
        while (item := await self.queue.get()) is not None:
            if isinstance(item, utils._StreamError):
                raise HTTPException(500, cast(Any, item.msg)["message"])
            items.append(item)
        return items

    def _take(self, update: Update) -> None:
        try:
            if update.error is not None:
                raise update.error
            for token in update.tokens:
                self.tokens.append(token)
                self._text.put_token(token)
                if self._pass_on():
                    return
            if update.has_ended:
                ends = self._settings["eos_token_id"]
                if self.tokens[-1] in (ends if isinstance(ends, list) else [ends]):
                    self._settings["max_new_tokens"] = None
                self._text.end()
                self._pass_on()
        except Exception as error:
            self.cancel()
            about: Any = {"message": f"{type(error).__name__}: {error}", "type": "server_error"}
            self.queue.put_nowait(utils._StreamError(about))

    def _pass_on(self) -> bool:
        """Returns whether a stop string has ended the answer."""
        while not self._items.empty():
            is_text = type(item := self._items.get_nowait()) is str
            if text := self._filter.feed(item) if is_text else self._filter.flush():
                self.queue.put_nowait(text)
            if self._filter.has_stopped:
                self.cancel()
                self._settings["max_new_tokens"] = None
                self.queue.put_nowait(None)
                return True
            if not is_text:
                self.queue.put_nowait(item)
        return False
