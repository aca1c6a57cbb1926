"""transformers' handlers of chats and completions, made to honour or refuse all that is asked."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from transformers.cli.serving import utils
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler

from torchq._serving.generating import Generator
from torchq._serving.images import images_in
from torchq._serving.settings import ChatSettings, CompletionSettings, Settings
from torchq._serving.stop_strings import cut_at_stop

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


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
            f"the prompt has {len(text)} characters, which is more than {engine.most_tokens} tokens"
        )
    # This names a lone surrogate, which JSON can spell.
    text.encode()


class Completions(_Checking, CompletionHandler):
    settings_class = CompletionSettings

    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request(body)
        engine: Any = self.model_manager.get_engine(body.get("model"))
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
            return self._rendered(engine, messages, body)
        except (LookupError, TypeError, AttributeError, TemplateError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"the messages or tools are malformed: {cause!a:.300}") from None

    def _rendered(self, engine: Generator, messages: Any, body: dict[str, Any]) -> Any:
        images = images_in(messages, takes_images=engine.modality is not utils.Modality.LLM)
        named = [each | {"role": _ROLES[each["role"]]} for each in messages]
        chat = self.get_processor_inputs_from_messages(named, engine.modality)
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

    async def _non_streaming(
        self, request_id: str, engine: Any, inputs: Any, generation_kwargs: Any, tools: Any = None
    ) -> Any:
        """Their handler parses the tokens anew, and the last of those hold any stop string."""
        if not (stops := generation_kwargs["stop_strings"]):
            return await super()._non_streaming(
                request_id, engine, inputs, generation_kwargs, tools
            )
        generation_kwargs["parser"] = utils.build_response_parser(
            engine.processor, engine.model_config, inputs["input_ids"], tools
        )
        response = await super()._non_streaming(
            request_id, engine, inputs, generation_kwargs, tools
        )
        result = json.loads(bytes(response.body))
        message = result["choices"][0]["message"]
        message["content"] = cut_at_stop(message["content"], stops)
        return JSONResponse(result)
