"""Ends a text before a stop string, which OpenAI's protocol leaves out of the answer."""

from collections.abc import Sequence


class StopFilter:
    """Passes on a text's pieces, and holds back what may turn out to start a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(places)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        start = next(starts, len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
