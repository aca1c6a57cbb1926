"""transformers' handlers of chats and completions, made to honour or refuse all that is asked."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from openai.types import CompletionUsage
from transformers.cli.serving import utils
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler

from torchq._serving.generating import Answer, Generator
from torchq._serving.images import images_in
from torchq._serving.settings import ChatSettings, CompletionSettings, Settings


class _Checking(utils.BaseHandler):
    settings_class: type[Settings]

    def _validate_request(self, body: dict[str, Any]) -> None:
        body["settings"] = self.settings_class.of(body)

    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> Any:
        engine: Any = self.model_manager.get_engine(body.get("model"))
        return body["settings"].arguments(model_generation_config, engine.vocabulary)

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        """Does nothing, since an answer does so as it starts."""

    def _streaming(self, *args: Any, **kwargs: Any) -> Any:
        response = super()._streaming(*args, **kwargs)  # type: ignore[misc]
        response.body_iterator = _with_ending(response.body_iterator)
        return response


async def _with_ending(events: AsyncIterator[str]) -> AsyncIterator[str]:
    async for each in events:
        yield each
    yield "data: [DONE]\n\n"


def _check_size(engine: Generator, text: str) -> None:
    """Spares the tokenizer a text that can't fit, which would hold up every other request."""
    if len(text) > engine.most_characters:
        raise ValueError(
            f"the prompt has {len(text)} characters, which is more than "
            f"{engine.most_prompt_tokens} tokens"
        )
    # This names a lone surrogate, which JSON can spell.
    text.encode()


class Completions(_Checking, CompletionHandler):
    settings_class = CompletionSettings

    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request(body)
        engine: Any = self.model_manager.get_engine(body.get("model"))
        prompt = body["settings"].prompt
        body["prompt"] = prompt if isinstance(prompt, str) else prompt[0]
        _check_size(engine, body["prompt"])


class Chats(_Checking, ChatCompletionHandler):
    settings_class = ChatSettings

    def render_messages(self, engine: Any, messages: Any, body: dict[str, Any]) -> Any:
        if body["settings"].tool_choice == "none":
            body["tools"] = None
        if body.get("tools") and not utils.get_response_template(
            engine.processor, engine.model_config
        ):
            raise ValueError(
                "tools: this model's tokenizer has no response_template to find calls by"
            )
        try:
            return self._rendered(engine, body)
        except (
            LookupError,
            TypeError,
            AttributeError,
            TemplateError,
            json.JSONDecodeError,
        ) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"the messages or tools are malformed: {cause!a:.300}") from None

    def _rendered(self, engine: Generator, body: dict[str, Any]) -> Any:
        given = body["settings"].messages
        messages = [{"role": each.role, "content": each.content} for each in given]
        images = images_in(messages, takes_images=engine.modality is not utils.Modality.LLM)
        # Their function drops a message's other fields, and its text if it has calls.
        converted = self.get_processor_inputs_from_messages(messages, engine.modality)
        chat = [ours | each.others() for ours, each in zip(converted, given, strict=True)]
        contents = (each["content"] for each in chat if isinstance(each["content"], list))
        parts = [part for content in contents for part in content if part["type"] == "image"]
        for part in parts:
            del part["url"]
        tools = self._normalize_tools(body.get("tools"))
        _check_size(engine, json.dumps([chat, tools], ensure_ascii=False))
        for part, image in zip(parts, images, strict=True):
            part["image"] = image
        inputs = engine.processor.apply_chat_template(
            chat,
            tools=tools,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **body["settings"].chat_template_kwargs,
        )
        # Text has no use for the types of its tokens, and only tokens alone are read in chunks.
        return dict(inputs) if images else {"input_ids": inputs["input_ids"]}

    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> Any:
        found = super()._build_generation_kwargs(body, model_generation_config)
        return found | {"tools": self._normalize_tools(body.get("tools")) or []}

    async def _non_streaming(
        self, request_id: str, engine: Any, inputs: Any, generation_kwargs: Any, tools: Any = None
    ) -> Any:
        """Joins what a stream would send. Theirs keeps a stop string, and fails at half a call."""
        answer = Answer(engine, inputs, generation_kwargs)
        items, asked = await answer.whole(), utils.prompt_length(inputs)
        kinds: Any = str, utils.ReasoningText, utils.ToolCall
        text, reasoning, calls = ([each for each in items if type(each) is kind] for kind in kinds)
        count = answer.total_tokens
        found = self._build_completion(
            request_id,
            "".join(text),
            engine.model_id,
            self._get_finish_reason(generation_kwargs, count, bool(calls)),
            CompletionUsage(
                prompt_tokens=asked, completion_tokens=count, total_tokens=asked + count
            ),
            [
                {"id": f"{request_id}_tool_call_{i}", "type": "function", "function": vars(call)}
                for i, call in enumerate(calls)
            ]
            or None,
            "".join(reasoning) or None,
        )
        return JSONResponse(found)
