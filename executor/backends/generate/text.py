"""From messages or a prompt to tokens, and from tokens to text as they come."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NoReturn

from ....scheduler.errors import ConfigError, RejectedError
from .export import Export

# What a decoder gives for the bytes of an unfinished character.
_UNFINISHED = "\ufffd"
# They mark the assistant's words for training, and render nothing.
_TRAINING_TAGS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_ROLES = ("system", "user", "assistant", "tool")


class Tokenizer:
    """A model's tokenizer and chat template."""

    def __init__(self, export: Export) -> None:
        try:
            import tokenizers
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError as error:
            advice = 'pip install "stagewise[generate]"'
            raise ConfigError(f"`generate` needs {error.name}: {advice}") from None
        self._export = export
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(export.tokenizer)
            if tokenizers.__version__.startswith("0."):  # What `transformers` installs.
                tokenizer.no_padding()
                tokenizer.no_truncation()
            else:
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
        except Exception as error:  # The library raises Exception itself.
            raise ConfigError(f"its tokenizer.json cannot be read: {error}") from None
        self._tokenizer = tokenizer
        self.end_tokens = set(export.end_tokens)
        if (end := tokenizer.token_to_id(export.special_tokens.get("eos_token", ""))) is not None:
            self.end_tokens.add(end)
        # As `transformers` sets it up, since templates are written for that.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False, **how})
        jinja.globals["raise_exception"] = _refuse
        jinja.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._templates = {
                name: jinja.from_string(_TRAINING_TAGS.sub(r"\1\2with\3", source))
                for name, source in export.templates.items()
            }
        except Exception as error:
            raise ConfigError(f"its chat template cannot be read: {error}") from None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def render(self, messages: object, tools: object) -> str:
        if tools and not isinstance(tools, list):
            raise RejectedError("`tools` must be a list")
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RejectedError("the model has no chat template, so give it a `prompt`")
        if tools and "tools" not in self._export.templates[name]:
            raise RejectedError("the model's chat template has no place for `tools`")
        if not isinstance(messages, list) or not messages:
            raise RejectedError("`messages` must be a list of at least one message")
        plain = [_with_plain_content(message) for message in messages]
        for message in plain:
            role, source = message["role"], self._export.templates[name]
            # Most templates print any role, and so would take a typing mistake for a speaker.
            if role not in _ROLES and f"'{role}'" not in source and f'"{role}"' not in source:
                if role != "developer":
                    raise RejectedError(f"role {role[:40]!r} is none of {', '.join(_ROLES)}")
                message["role"] = "system"
        try:
            return self._templates[name].render(
                self._export.special_tokens,
                messages=plain,
                tools=tools or None,
                add_generation_prompt=True,
            )
        except Exception as error:
            raise RejectedError(f"the chat template refuses these messages: {error}") from None


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _with_plain_content(message: Any) -> dict[str, Any]:
    """OpenAI's clients may send a message's text as a list of parts."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RejectedError("each of `messages` must be an object with a `role`")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        texts: list[Any] = [isinstance(part, dict) and part.get("text") for part in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise RejectedError("a message's `content` must be text, or a list of text parts")
    return message | {"content": content}


class Detokenizer:
    """Gives each token's text once it is certain: whole characters, and none of a stop string."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], before: Sequence[int]
    ) -> None:
        self._decode, self._stops = decode, stops
        # A token's text depends on whether one precedes it, so the last are decoded again.
        self._before, self._pending = list(before), list[int]()
        # How many characters of the pending tokens have been taken.
        self._taken = 0
        # It may be the beginning of a stop string.
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: Sequence[int], *, is_last: bool) -> str:
        text = self._held + self._characters(tokens, is_last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        certain = len(text)
        for stop in () if is_last else self._stops:
            starts = range(max(0, len(text) - len(stop)), certain)
            certain = next((at for at in starts if stop.startswith(text[at:])), certain)
        self._held = text[certain:]
        return text[:certain]

    def _characters(self, tokens: Sequence[int], is_last: bool) -> str:
        self._pending += tokens
        before, text = self._decode(self._before), self._decode(self._before + self._pending)
        # With byte fallback, an unfinished character spoils the bytes before it too.
        text = text[len(before) :] if text.startswith(before) else self._decode(self._pending)
        whole = text if is_last else text.rstrip(_UNFINISHED)
        new, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if whole and whole == text:
            self._before, self._pending, self._taken = self._pending, [], 0
        return new
