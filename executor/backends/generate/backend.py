"""The `generate` kind: its ports, its options, and the way from a call to a generation."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import replace

from ....scheduler.errors import ConfigError, RejectedError
from ....scheduler.graph import ModuleSpec, Traits
from ....scheduler.signature import JSON, Signature, TensorType, closest, format_shape
from ...tensors.arrays import Array
from ..base import Backend, Call, Instance, Move, Resources
from ..cache import Cache
from ..onnx import settings as onnx
from ..onnx.compiler import SPIN_DURING_A_CALL, Compiler
from ..onnx.model_file import ModelFile
from .batcher import Batcher
from .caches import GrowingCache, InPlaceCache
from .decoder import ENCODER_STATES, Decoder, Feeds
from .export import Export, locate, read_export
from .generation import Generation
from .probe import Abilities, probe
from .sampling import Settings, read_settings
from .slots import Slots
from .text import Detokenizer, Tokenizer

_OPTIONS = ("model", "cache_mb", "providers", "session")
_CACHE_MB = 2048
_PROMPTS = ("messages", "prompt", "input_ids")
# Longer text is refused before it is tokenized.
_MOST_CHARACTERS_PER_TOKEN = 64
_CHECKPOINT = np.dtype("<u4")

_optional = partial(TensorType, shape=(), sequence=False, optional=True)
_output = partial(TensorType, shape=(), sequence=False)
_INPUTS = {
    "messages": _optional(JSON),
    "prompt": _optional("string"),
    "input_ids": _optional("int64", shape=(-1,)),
    "tools": _optional(JSON),
    "max_tokens": _optional("int64"),
    "temperature": _optional("float32"),
    "top_p": _optional("float32"),
    "top_k": _optional("int64"),
    "seed": _optional("int64"),
    "stop": _optional(JSON),
}
_OUTPUTS = {
    "token": _output("int64"),
    "text": _output("string"),
    "finish_reason": _output("string", final=True),
    "prompt_tokens": _output("int64", final=True),
    "completion_tokens": _output("int64", final=True),
}


class _Snapshot(Struct, frozen=True):
    file: ModelFile
    export: Export
    abilities: Abilities
    # The most tokens of a prompt and its reply: the model's limit, or what fits in `cache_mb`.
    context: int


class GenerateBackend(Backend):
    """Finds, inspects and loads the decoder of a `generate` module."""

    traits = Traits(batches_steps=True)
    concurrency = 16

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        if not isinstance(spec.target, str):
            raise ConfigError(f"`generate` must be the path of a folder, not {spec.target!r}")
        if spec.files:
            raise ConfigError("a `generate` module takes no `files`")
        _check_keys("options", spec.options, _OPTIONS)
        _check_keys("outputs", spec.outputs, tuple(_OUTPUTS))
        _check_keys("args", spec.args, ("prompt", *Settings.__struct_fields__))
        try:
            read_settings({key: value for key, value in spec.args.items() if key != "prompt"})
        except ValueError as error:
            raise ConfigError(f"in `args`, {error}") from None
        if not isinstance(spec.args.get("prompt", ""), str):
            raise ConfigError("`args.prompt` must be text")
        if type(size := spec.options.get("cache_mb", 1)) is not int or size < 1:
            raise ConfigError(f"`options.cache_mb` must be a whole number above 0, not {size!r}")
        if not isinstance(model := spec.options.get("model", ""), str):
            raise ConfigError(f"`options.model` must be the name of a file, not {model!r}")
        onnx.read_settings(_session_options(spec))
        folder, path = locate(spec.target, spec.folder, model)
        return replace(spec, target=folder, options=spec.options | {"model": path})

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        if not any(name in (*spec.inputs, *spec.args) for name in _PROMPTS):
            raise ConfigError("it needs one of the inputs `messages`, `prompt` and `input_ids`")
        export = read_export(spec.target)
        Tokenizer(export)
        compiler = _compiler(spec, resources)
        file = ModelFile.at(spec.options["model"], compiler.cache)
        session = compiler.open(file)
        try:
            decoder = Decoder(session, export)
            abilities = probe(decoder, is_on_cpu=compiler.settings.is_on_cpu)
        except ConfigError as error:
            name = os.path.basename(file.path)
            raise ConfigError(f"`generate` cannot run {name}: {error}") from None
        for token in (*export.suppressed, *export.suppressed_first):
            if not 0 <= token < abilities.vocabulary:
                raise ConfigError(f"its config suppresses token {token}, which it does not have")
        layout = InPlaceCache if abilities.appends_in_place else GrowingCache
        context = _cache_bytes(spec) // (layout.footprint([1]) * decoder.token_bytes)
        context = min(context, export.context or context)
        if context < 2:
            raise ConfigError("`options.cache_mb` is too small for a prompt and a reply")
        inputs = dict(_INPUTS)
        if decoder.has_encoder:
            inputs[ENCODER_STATES] = TensorType(decoder.dtypes[ENCODER_STATES].name, sequence=False)
        refused = {}
        if not export.templates:
            refused["messages"] = refused["tools"] = "the model has no chat template"
        snapshot = msgpack.encode(_Snapshot(file, export, abilities, context))
        outputs = {name: _OUTPUTS[name] for name in spec.outputs or _OUTPUTS}
        return Signature(inputs, outputs, refused, snapshot=snapshot, yields=True)

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        snapshot = msgpack.decode(signature.snapshot, type=_Snapshot)
        file = replace(snapshot.file, path=spec.options["model"])
        decoder = Decoder(_compiler(spec, resources).open(file), snapshot.export)
        return _Generator(spec, snapshot, decoder, resources.calls)

    def relocate(self, spec: ModuleSpec, signature: Signature, move: Move) -> ModuleSpec:
        # The snapshot has all else that a replica needs of the folder.
        return replace(spec, options=spec.options | {"model": move("model", spec.options["model"])})


class _Generator(Instance):
    def __init__(self, spec: ModuleSpec, snapshot: _Snapshot, decoder: Decoder, calls: int) -> None:
        self._args, self._decoder = spec.args, decoder
        self._export, self._context = snapshot.export, snapshot.context
        self._tokenizer = Tokenizer(snapshot.export)
        abilities = snapshot.abilities
        self._vocabulary = abilities.vocabulary
        cache = (
            InPlaceCache(decoder, calls, snapshot.context, abilities.vocabulary)
            if abilities.appends_in_place
            else GrowingCache(decoder, calls)
        )
        reuses = abilities.takes_pieces and not decoder.has_encoder
        self._slots = Slots(cache, decoder, _cache_bytes(spec), reuses)
        self._batcher = Batcher(cache, self._slots, abilities)

    def run(self, inputs: Mapping[str, Any], call: Call) -> Iterator[dict[str, Any]]:
        generation, batcher = self._begin(inputs), self._batcher
        for token in np.frombuffer(call.resumes_from, _CHECKPOINT).tolist():
            generation.append(token)
        reason = generation.finish_reason
        try:
            if not reason:
                call.on_cancel(partial(batcher.drop, generation))
                generation.on_begin = call.begin
                batcher.add(generation)
            while not reason:
                if not (element := batcher.read(generation)):
                    return
                token, text, reason = element
                call.checkpoint = token.to_bytes(_CHECKPOINT.itemsize, "little")
                call.cache_bytes = batcher.cache_bytes
                yield {"token": token, "text": text}
        finally:
            batcher.drop(generation)
        finals = {
            "finish_reason": reason,
            "prompt_tokens": generation.prompt_length,
            "completion_tokens": generation.reply_length,
        }
        if finals := {name: finals[name] for name in call.outputs if name in finals}:
            yield finals

    def close(self) -> None:
        self._batcher.close()

    def _begin(self, inputs: Mapping[str, Any]) -> Generation:
        values = {name: _plain(value) for name, value in inputs.items() if name != ENCODER_STATES}
        given = [name for name in _PROMPTS if name in values]
        values = self._args | values
        if len(given) > 1 or not (given or "prompt" in values):
            raise RejectedError(
                "give exactly one of `messages`, `prompt` and `input_ids`, not "
                + (" and ".join(given) or "none")
            )
        try:
            names = values.keys() & Settings.__struct_fields__
            settings = read_settings({name: values[name] for name in names})
        except ValueError as error:
            raise RejectedError(str(error)) from None
        form, tokenizer = given[0] if given else "prompt", self._tokenizer
        # Some tokenizers drop the space before a text's first word, which a continuation needs.
        continues = form == "prompt" and not self._decoder.has_encoder
        before = tokenizer.encode("a", add_special_tokens=False) if continues else []
        generation = Generation(
            self._prompt(form, values),
            self._context,
            self._encoder_feeds(inputs[ENCODER_STATES]) if self._decoder.has_encoder else {},
            settings,
            self._export,
            tokenizer.end_tokens,
            Detokenizer(tokenizer.decode, settings.stops, before),
        )
        if not self._slots.fits_alone(generation):
            raise RejectedError(f"with its {ENCODER_STATES}, it needs more than `cache_mb`")
        return generation

    def _prompt(self, form: str, values: Mapping[str, Any]) -> list[int]:
        value, tools, has_encoder = values[form], values.get("tools"), self._decoder.has_encoder
        limit = f"the context holds {self._context:,} tokens, with the reply"
        if self._context != self._export.context:
            limit += " (a larger `cache_mb` would hold more)"
        if tools and form != "messages":
            raise RejectedError("`tools` go with `messages`")
        tokens: list[int] = value
        if form != "input_ids":
            text = self._tokenizer.render(value, tools) if form == "messages" else value
            if len(text) > self._context * _MOST_CHARACTERS_PER_TOKEN:
                raise RejectedError(f"the prompt has {len(text):,} characters, but {limit}")
            is_bare = form == "prompt" and not has_encoder
            tokens = self._tokenizer.encode(text, add_special_tokens=is_bare)
            start = self._export.start_token
            if has_encoder and start is not None and tokens[:1] != [start]:
                tokens.insert(0, start)
        if not tokens:
            raise RejectedError("the prompt is empty")
        if len(tokens) >= self._context:
            raise RejectedError(f"the prompt has {len(tokens):,} tokens, but {limit}")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocabulary:
                raise RejectedError(f"token {token} is not among the model's {self._vocabulary:,}")
        return tokens

    def _encoder_feeds(self, states: Array) -> Feeds:
        width = self._decoder.encoder_width
        if states.ndim < 2 or states.shape[:-2] not in ((), (1,)) or states.shape[-1] != width:
            raise RejectedError(
                f"{ENCODER_STATES} must be [1, frames, {width}], not {format_shape(states.shape)}"
            )
        if not states.size:
            raise RejectedError(f"{ENCODER_STATES} has no frames")
        return self._decoder.encoder_feeds(states.reshape(1, -1, width))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _check_keys(label: str, given: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in given:
        if key not in known:
            guess = closest(str(key), known)
            advice = f"did you mean {guess!r}?" if guess else f"it takes: {', '.join(known)}"
            raise ConfigError(f"`{label}` of a `generate` module has no key {key!r}; {advice}")


def _cache_bytes(spec: ModuleSpec) -> int:
    return int(spec.options.get("cache_mb", _CACHE_MB)) << 20


def _session_options(spec: ModuleSpec) -> dict[str, Any]:
    return {key: spec.options[key] for key in ("providers", "session") if key in spec.options}


def _compiler(spec: ModuleSpec, resources: Resources) -> Compiler:
    settings = onnx.read_settings(_session_options(spec), resources.device)
    settings = replace(
        settings,
        entries=SPIN_DURING_A_CALL | settings.entries,
        # It would keep a memory plan for every shape, and each step has a new one.
        attributes={"enable_mem_pattern": False} | settings.attributes,
    )
    return Compiler(settings, resources.threads, Cache())
