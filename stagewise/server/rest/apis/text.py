"""OpenAI's APIs that answer with text: chat, completions and transcriptions."""

import time
from collections import defaultdict
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ....executor.tensors.arrays import Data
from ....scheduler.errors import InputError
from ....scheduler.signature import JSON, TensorType
from ..calls import header, json_response
from ..errors import openai_error
from ..events import event, event_stream
from ..forms import Part, parse_form
from ..values import from_parts
from .call import Call, Json, Neutral, new_id, read_fields

_COUNTS = ("prompt_tokens", "completion_tokens")
_TEXT_NEUTRAL: Neutral = {"n": (1,), "logprobs": (False,), "stop": ([], ""), "logit_bias": ({},)}
_CHAT_NEUTRAL: Neutral = {
    **_TEXT_NEUTRAL,
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
_COMPLETION_NEUTRAL: Neutral = {**_TEXT_NEUTRAL, "echo": (False,), "suffix": ("",)}
_TRANSCRIPTION_NEUTRAL: Neutral = dict.fromkeys(
    ("timestamp_granularities", "include", "known_speaker_names"), ()
)


class _StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class _Generation(Struct, kw_only=True):
    model: str
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class _ChatFields(_Generation):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]


class _CompletionFields(_Generation):
    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=1)]


class _TranscriptionFields(Struct):
    model: str
    response_format: Literal["json", "text"] = "json"
    stream: bool = False


class _Text(Call):
    """A call whose output `text` is sent whole, or as an event for each element."""

    _has_text = False

    def _take(self, outputs: dict[str, Data]) -> str:
        """The text in a chunk, or in a whole result. The rest is kept for the end."""
        self.keep_further(outputs)
        self._has_text |= self.ports["text"] in outputs
        return "".join(each.item() for each in self.elements(outputs, "text"))

    def reply(self, outputs: dict[str, Data]) -> Response:
        self.require(outputs, "text")
        return self._whole(self._take(outputs))

    async def stream(self, request: Request) -> Response:
        def chunk(outputs: dict[str, Data]) -> bytes:
            return self._delta(text) if (text := self._take(outputs)) else b""

        def end() -> bytes:
            if not self._has_text:
                self.require((), "text")
            return self._end()

        return await event_stream(
            request, self.engine, self.request, chunk, end, lambda error: event(openai_error(error))
        )

    def _whole(self, text: str) -> Response:
        raise NotImplementedError

    def _delta(self, text: str) -> bytes:
        raise NotImplementedError

    def _end(self) -> bytes:
        raise NotImplementedError


class Completions(_Text):
    """A prompt's continuation."""

    api = "completions"
    _prefix, _whole_object, _chunk_object = "cmpl-", "text_completion", "text_completion"

    def read(self, fields: Json) -> None:
        own = read_fields(fields, _CompletionFields)
        prompt = own.prompt if isinstance(own.prompt, str) else own.prompt[0]
        self._begin(own, {"prompt": prompt}, fields, _COMPLETION_NEUTRAL)

    def _begin(self, own: _Generation, roles: Json, fields: Json, neutral: Neutral) -> None:
        self.choose(own.model)
        if (most := fields.get("max_completion_tokens")) is not None:
            fields["max_tokens"] = most
        self.prepare(roles, fields, own.__struct_fields__, neutral, streams=own.stream)
        self._head = {"id": new_id(self._prefix), "created": int(time.time()), "model": own.model}
        self._ends_with_usage = own.stream_options.include_usage
        self._reason = "stop"
        self._counts = dict.fromkeys(_COUNTS, 0)

    def _take(self, outputs: dict[str, Data]) -> str:
        for reason in self.elements(outputs, "finish_reason"):
            self._reason = reason.item()
        for role in _COUNTS:
            self._counts[role] += self.count(outputs, role)
        return super()._take(outputs)

    def _whole(self, text: str) -> Response:
        reply = self._message(self._whole_object, text, self._reason)
        return json_response(reply | self._usage() | self.further)

    def _delta(self, text: str) -> bytes:
        return event(self._message(self._chunk_object, text, None))

    def _end(self) -> bytes:
        chunks = [self._message(self._chunk_object, "", self._reason)]
        if self._ends_with_usage and (usage := self._usage()):
            chunks.append(chunks[0] | {"choices": []} | usage)
        chunks[-1] |= self.further
        return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"

    def _message(self, kind: str, text: str, reason: str | None) -> Json:
        choice = {"index": 0, **self._content(text), "logprobs": None, "finish_reason": reason}
        return {**self._head, "object": kind, "choices": [choice]}

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _usage(self) -> Json:
        if self.ports.keys().isdisjoint(_COUNTS):
            return {}
        return {"usage": {**self._counts, "total_tokens": sum(self._counts.values())}}


class Chat(Completions):
    """The next message of a conversation."""

    api = "chat"
    _prefix, _whole_object, _chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _has_begun = False

    def read(self, fields: Json) -> None:
        own = read_fields(fields, _ChatFields)
        self._begin(own, {"messages": own.messages}, fields, _CHAT_NEUTRAL)

    def _content(self, text: str) -> Json:
        if self._has_begun:
            return {"delta": {"content": text} if text else {}}
        self._has_begun = True
        key = "delta" if self.request.streams else "message"
        return {key: {"role": "assistant", "content": text}}


class Transcriptions(_Text):
    """The words in a sound file."""

    api = "transcriptions"

    def parse(self, body: bytes, request: Request) -> Json:
        named: dict[str, list[Part]] = defaultdict(list)
        for part in parse_form(body, header(request, "content-type")):
            named[part.name.removesuffix("[]")].append(part)
        return named

    def convert(self, value: list[Part], port: TensorType, name: str) -> object:
        if port.dtype in (JSON, None) and value[0].name.endswith("[]"):
            return [from_parts([part], TensorType("string"), name) for part in value]
        return from_parts(value, port, name)

    def read(self, fields: Json) -> None:
        if len(files := fields.pop("file", ())) != 1:
            raise InputError("the form must have one `file`")
        texts = {
            name: ",".join(part.data.decode(errors="replace") for part in fields.pop(name))
            for name in _TranscriptionFields.__struct_fields__
            if name in fields
        }
        own = read_fields(texts, _TranscriptionFields, strict=False)
        self.choose(own.model)
        self._is_plain = own.response_format == "text" and not own.stream
        self._texts: list[str] = []
        self.prepare(
            {"audio": files},
            fields,
            (),
            _TRANSCRIPTION_NEUTRAL,
            streams=own.stream,
            has_further=not self._is_plain,
        )

    def _whole(self, text: str) -> Response:
        if self._is_plain:
            return PlainTextResponse(text, headers={"X-Content-Type-Options": "nosniff"})
        return json_response({"text": text, **self.further})

    def _delta(self, text: str) -> bytes:
        self.hold(len(text.encode()))
        self._texts.append(text)
        return event({"type": "transcript.text.delta", "delta": text})

    def _end(self) -> bytes:
        return event({"type": "transcript.text.done", "text": "".join(self._texts), **self.further})
