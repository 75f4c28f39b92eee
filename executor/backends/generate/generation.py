"""One request's reply, token by token."""

from collections.abc import Callable, Container
from queue import SimpleQueue

import numpy as np

from ...tensors.arrays import Array
from .decoder import Feeds
from .export import Export
from .sampling import Settings, choose
from .text import Detokenizer

# A token, its text, and the reason if the reply ends there.
Element = tuple[int, str, str | None]


class Generation:
    """The tokens of a prompt and of its reply so far, and the rules for the next."""

    def __init__(
        self,
        prompt: list[int],
        context: int,
        encoder: Feeds,
        settings: Settings,
        export: Export,
        end_tokens: Container[int],
        detokenizer: Detokenizer,
    ) -> None:
        self.tokens, self.prompt_length, self.encoder = prompt, len(prompt), encoder
        self.most_tokens = min(context, len(prompt) + settings.max_tokens)
        self._settings, self._export = settings, export
        self._end_tokens, self._detokenizer = end_tokens, detokenizer
        self.finish_reason: str | None = None
        # None tells the reader that the generation was cancelled.
        self.unread: SimpleQueue[Element | Exception | None] = SimpleQueue()
        self.is_paused = self.is_dropped = False
        # Called once, before its first piece is fed.
        self.on_begin: Callable[[], object] | None = None

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def sample(self, logits: Array) -> Element:
        if suppressed := self._export.suppressed:
            logits[suppressed] = -np.inf
        if not self.reply_length:
            logits[self._export.suppressed_first] = -np.inf
        return self.append(choose(logits, self._settings, self.reply_length))

    def append(self, token: int) -> Element:
        self.tokens.append(token)
        is_end = token in self._end_tokens
        is_last = is_end or len(self.tokens) >= self.most_tokens
        text = self._detokenizer.add([] if is_end else [token], is_last=is_last)
        if is_end or self._detokenizer.has_stopped:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"
        return token, text, self.finish_reason
