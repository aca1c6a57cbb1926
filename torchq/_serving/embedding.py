"""Embeds texts with a model of sentence-transformers. transformers' server has no such route."""

import asyncio
import base64
from functools import partial
from typing import Annotated, Any, Literal

from fastapi.responses import JSONResponse
from pydantic import Field

from torchq._serving.settings import Fields
from torchq._serving.worker import Worker

_Text = Annotated[str, Field(min_length=1, max_length=2**20)]


class EmbeddingSettings(Fields):
    model: str | None = None
    input: _Text | Annotated[list[_Text], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    user: str | None = None


class Embedder:
    def __init__(self, name: str, model: Any, worker: Worker) -> None:
        self._name, self._model, self._worker = name, model, worker

    async def embed(self, settings: EmbeddingSettings) -> JSONResponse:
        return await asyncio.wrap_future(self._worker.submit(partial(self._run, settings)))

    def _run(self, settings: EmbeddingSettings) -> JSONResponse:
        given = [settings.input] if isinstance(settings.input, str) else settings.input
        # A model that also sees images would take a bare text for one's path or URL.
        texts = [{"text": text} for text in given]
        tokens = sum(self._count(place, text) for place, text in enumerate(texts))
        vectors = self._model.encode(
            texts,
            normalize_embeddings=True,
            truncate_dim=settings.dimensions,
            show_progress_bar=False,
        ).astype("<f4")
        if vectors.shape[1] < (settings.dimensions or 0):
            raise ValueError(f"dimensions: this model has only {vectors.shape[1]}")
        in_base64 = settings.encoding_format == "base64"
        data = [
            {
                "object": "embedding",
                "index": place,
                "embedding": base64.b64encode(each).decode() if in_base64 else each.tolist(),
            }
            for place, each in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "model": self._name, "data": data, "usage": usage})

    def _count(self, place: int, text: dict[str, str]) -> int:
        """Refuses a text that `encode` would cut short."""
        most = self._model.max_seq_length
        prompt = self._model.prompts.get(self._model.default_prompt_name)
        whole = {"text": {"truncation": False, "verbose": False}}
        features = self._model.preprocess([text], prompt=prompt, processing_kwargs=whole)
        count: int = features["input_ids"].numel()
        if most and count > most:
            raise ValueError(f"input {place} has {count} tokens, but the model takes {most}")
        return count
