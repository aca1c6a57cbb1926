"""Transcribes a sound file. transformers' handler would ignore its language, and its end."""

import asyncio
from functools import partial
from typing import Annotated, Any, BinaryIO, Literal

import soundfile
import soxr
from fastapi import Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from openai.types.audio import Transcription
from pydantic import Field
from starlette.datastructures import UploadFile

from torchq._serving.settings import Fields
from torchq._serving.worker import Worker

# This is about three quarters of an hour of a CD.
_MOST_SAMPLES = 2**28


class _Settings(Fields):
    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "text"] = "json"
    temperature: Annotated[float, Field(ge=0, le=0)] = 0
    stream: Literal["false"] = "false"


class Transcriber:
    def __init__(self, model: Any, processor: Any, worker: Worker) -> None:
        self._model, self._processor, self._worker = model, processor, worker

    async def transcribe(self, file: BinaryIO, language: str | None) -> str:
        rate = self._processor.feature_extractor.sampling_rate
        sound = await asyncio.to_thread(_read, file, rate)
        return await asyncio.wrap_future(self._worker.submit(partial(self._run, sound, language)))

    def _run(self, sound: Any, language: str | None) -> str:
        extractor = self._processor.feature_extractor
        is_long = len(sound) > getattr(extractor, "n_samples", len(sound))
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = extractor(
            sound,
            sampling_rate=extractor.sampling_rate,
            return_tensors="pt",
            return_attention_mask=True,
            **whole,
        ).to(self._model.dtype)
        options: dict[str, Any] = {"return_timestamps": True} if is_long else {}
        if getattr(self._model.generation_config, "is_multilingual", False):
            options |= {"task": "transcribe", "language": language}
        elif language not in (None, "en"):
            raise ValueError("language: this model can't be told one")
        tokens = self._model.generate(**inputs, **options)[0]
        return str(self._processor.decode(tokens, skip_special_tokens=True)).strip()


def _read(file: BinaryIO, rate: int) -> Any:
    try:
        with soundfile.SoundFile(file) as sound:
            samples = sound.frames * max(sound.channels, rate / sound.samplerate)
            if not 0 < samples <= _MOST_SAMPLES:
                raise ValueError(f"file: a sound must have from 1 to {_MOST_SAMPLES:,} samples")
            mono = sound.read(dtype="float32", always_2d=True).mean(1)
            return soxr.resample(mono, sound.samplerate, rate)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"file: it must be WAV, FLAC, Ogg or MP3: {error.error_string}") from None


class Transcriptions:
    def __init__(self, models: Any) -> None:
        self._models = models

    async def handle_request(self, request: Request) -> Response:
        async with request.form(max_files=1) as form:
            fields = dict(form)
            if not isinstance(upload := fields.pop("file", None), UploadFile):
                raise ValueError("file: a sound file is required")
            settings = _Settings.of(fields)
            transcriber = self._models.find(settings.model, Transcriber)
            text = await transcriber.transcribe(upload.file, settings.language)
        if settings.response_format == "text":
            return PlainTextResponse(text)
        return JSONResponse(Transcription(text=text).model_dump(exclude_none=True))
