"""Reads a record of a calibration file: a text or a chat, with any images or sounds."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

Message = dict[str, Any]
# The types of a message's parts, as chat templates and OpenAI's API name them.
_MEDIA_TYPES = {"image": "image", "image_url": "image", "audio": "audio"}
_PART_TYPES = "text", *_MEDIA_TYPES
_MEDIA_FIELDS = {"image": "image", "images": "image", "audio": "audio", "audios": "audio"}
_MAY_HAVE_MEDIA = re.compile(r'"(image|audio)')
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]*://", re.IGNORECASE)


class MediaChat(NamedTuple):
    """A chat in which each image or sound is a part ``{"type": T, T: path or data URL}``."""

    line: int
    messages: list[Message]
    tools: Any


def parts_of(message: Message) -> list[dict[str, Any]]:
    return message.get("content") or []


def _is_text_or_parts(content: Any) -> bool:
    """A tool's result may also be any JSON."""
    if isinstance(content, list):
        return all(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in content)
    return isinstance(content, str)


class RecordReader:
    """Gives a record's text, or its `MediaChat`. An error names the line.

    Attributes:
        unused: What the records had that the model isn't shown, each with its first line.
    """

    def __init__(self, path: Path, templater: Any, modalities: Collection[str]) -> None:
        self._path, self._templater, self._modalities = path, templater, modalities
        self.unused: dict[str, int] = {}
        self._line = 0

    def may_have_media(self, line: str) -> bool:
        return bool(self._modalities and _MAY_HAVE_MEDIA.search(line))

    def read(self, number: int, line: str) -> str | MediaChat:
        self._line = number
        try:
            found = self._record(json.loads(line)) if line.strip() else ""
            # JSON can hold half of a surrogate pair, which no tokenizer takes.
            json.dumps(found, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            cause = f"it is not JSON ({error.msg}); give each record a line of its own"
        except (ValueError, TypeError, OSError, RecursionError, TemplateError) as error:
            cause = str(error).partition("\n")[0]
        else:
            return found
        raise ValueError(f"{self._path}, line {number}: {cause}")

    def _record(self, record: Any) -> str | MediaChat:
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object; give each record a line of its own")
        rest = {field: value for field, value in record.items() if value not in (None, [])}
        # A record may list its images or sounds in a field, beside its text or its chat.
        listed: dict[str, list[Any]] = {"image": [], "audio": []}
        for field, kind in _MEDIA_FIELDS.items():
            if kind in self._modalities and (value := rest.pop(field, None)):
                listed[kind] += value if isinstance(value, list) else [value]
        found: str | MediaChat
        if record.get("messages") is not None:
            found = self._chat(rest.pop("messages", []), rest.pop("tools", None), listed)
        elif any(listed.values()) and isinstance(text := rest.pop("text", ""), str):
            parts = [self._media(kind, each) for kind in listed for each in listed[kind]]
            content = [*parts, {"type": "text", "text": text}]
            found = MediaChat(self._line, [{"role": "user", "content": content}], None)
        elif isinstance(record.get("text"), str):
            found = rest.pop("text")
        elif "text" in record:
            has = json.dumps(record["text"])[:40]
            raise ValueError(f"it needs a string as 'text', but has {has}")
        else:
            raise ValueError(
                f"it needs a string as 'text' or a list as 'messages', but its fields are "
                f"{list(record)}; to calibrate on the JSON itself, name the file .txt"
            )
        for field in rest:
            self._note(f"the field {field[:40]!r}")
        return found

    def _chat(self, given: Any, tools: Any, listed: dict[str, list[Any]]) -> str | MediaChat:
        if not isinstance(given, list) or not all(
            isinstance(message, dict) and "role" in message for message in given
        ):
            raise ValueError(
                "'messages' must be a list of objects, each with a 'role' and 'content'"
            )
        if not getattr(self._templater, "chat_template", None):
            raise ValueError("it is a chat, but the model's tokenizer has no chat template")
        messages = [self._message(each, listed) for each in given]
        if extra := next((kind for kind in listed if listed[kind]), None):
            raise ValueError(f'each {extra} that it lists needs a part {{"type": "{extra}"}}')
        if not messages:
            return ""
        if any(part["type"] != "text" for each in messages for part in parts_of(each)):
            self._note_omissions(messages, tools)
            return MediaChat(self._line, messages, tools)
        # A template takes contents as strings or as parts, and may misread the other in silence.
        strings = [
            each | {"content": "".join(p["text"] for p in parts)}
            if (parts := parts_of(each))
            else each
            for each in messages
        ]
        try:
            prefers_parts = self._dropped(strings, tools) == [
                m for m in strings if m.get("content")
            ]
        except (TypeError, TemplateError):
            prefers_parts = True
        self._note_omissions(messages := messages if prefers_parts else strings, tools)
        return self._rendered(messages, tools)

    def _message(self, message: Message, listed: dict[str, list[Any]]) -> Message:
        """Gives the content, if there is any, as a list of parts."""
        content = message.get("content")
        if content == "" or (content is None and message.get("tool_calls")):
            return message
        if message["role"] in ("tool", "ipython") and not _is_text_or_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        if not isinstance(content, str | list):
            has = json.dumps(content)[:40]
            raise ValueError(f"a message needs a string or a list as 'content', but has {has}")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return message | {"content": [self._part(part, listed) for part in parts] or ""}

    def _part(self, part: Any, listed: dict[str, list[Any]]) -> dict[str, Any]:
        name = part.get("type") if isinstance(part, dict) else None
        if name == "text" and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
        if name not in _MEDIA_TYPES:
            has = json.dumps(part)[:60]
            raise ValueError(f"a part must be a text, an image or audio, but it has {has}")
        kind = _MEDIA_TYPES[name]
        if kind not in self._modalities:
            raise ValueError(f"it has an {kind} part, which this model doesn't take")
        sources = [part[key] for key in (name, "url", "path") if part.get(key)]
        sources += [f"data:{kind}/*;base64,{part['base64']}"] if part.get("base64") else []
        if not sources and listed[kind]:
            sources = [listed[kind].pop(0)]
        if len(sources) != 1:
            raise ValueError(f"an {kind} part needs one path or data URL, but has {len(sources)}")
        return self._media(kind, sources[0])

    def _media(self, kind: str, source: Any) -> dict[str, Any]:
        """Passes on only a data URL or a whole path, so that no library fetches anything."""
        source = source.get("url") or source.get("path") if isinstance(source, dict) else source
        if not isinstance(source, str):
            raise ValueError(f"its {kind} must be a path or a data URL")
        if source.startswith(f"data:{kind}/"):
            return {"type": kind, kind: source}
        if _URL.match(source := source.removeprefix("file://")):
            raise ValueError(f"torchq fetches no URL; download {source[:200]!r} and give its path")
        for path in (self._path.parent / source, Path(source)):
            if path.is_file():
                return {"type": kind, kind: str(path.absolute())}
        raise ValueError(f"its {kind} {source[:200]!r} is not a file")

    def _note_omissions(self, messages: list[Message], tools: Any) -> None:
        """Notes each piece without which the chat would read the same."""
        whole = self._rendered(messages, tools)
        for message in self._dropped(messages, tools):
            self._note(f"{message['role']!r:.40} messages, which the chat template leaves out")
        if tools and self._rendered(messages, None) == whole:
            self._note("'tools', which the chat template leaves out")
        for key in sorted({k for each in messages for k in each if each[k]} - {"role", "content"}):
            blanked = [
                each | {key: type(each[key])()} if key in each else each for each in messages
            ]
            try:
                if self._rendered(blanked, tools) == whole:
                    self._note(f"a message's {key[:40]!r}, which the chat template leaves out")
            except (TypeError, TemplateError):
                continue

    def _dropped(self, messages: list[Message], tools: Any) -> list[Message]:
        """Marks each message's text, since a template may rightly trim or escape the real one."""
        marked, marks = list(messages), {}
        for index, each in enumerate(messages):
            if content := each.get("content"):
                marks[mark := f"torchq{index}mark"] = each
                parts = [{"type": "text", "text": mark}]
                marked[index] = each | {"content": mark if isinstance(content, str) else parts}
        text = self._rendered(marked, tools)
        return [each for mark, each in marks.items() if mark not in text]

    def _rendered(self, messages: list[Message], tools: Any) -> str:
        return str(self._templater.apply_chat_template(messages, tools=tools, tokenize=False))

    def _note(self, what: str) -> None:
        if len(self.unused) < 20:
            self.unused.setdefault(what, self._line)
