"""Reads an exported model's folder: which file is the decoder, and what its configs say."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from ....scheduler.errors import ConfigError
from ...system.files import HUB_PREFIX, fetch_matching, fetch_siblings, resolve_file
from ..cache import Cache
from ..onnx.model_file import check_file, external_locations

_CONFIGS = ("genai_config.json", "generation_config.json", "config.json")
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_USUAL_DECODERS = (
    "decoder_model_merged.onnx",
    "onnx/decoder_model_merged.onnx",
    "model.onnx",
    "onnx/model.onnx",
)
_CONTEXT_KEYS = (
    "context_length",
    "max_target_positions",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
)


class Export(msgspec.Struct, frozen=True):
    """All that is needed of a folder, apart from the decoder itself."""

    tokenizer: str
    # By name. A lone template is "default".
    templates: dict[str, str]
    # Such as `bos_token`, for the template.
    special_tokens: dict[str, str]
    end_tokens: list[int]
    # In tokens. None if the model has no limit of its own.
    context: int | None
    # The first token of a decoder that follows an encoder.
    start_token: int | None
    # Tokens that are never chosen, and those that are never chosen first.
    suppressed: list[int]
    suppressed_first: list[int]
    # For a cache whose ports do not give its shape.
    heads: int | None
    head_size: int | None


def locate(target: str, base: str, model: str | None) -> tuple[str, str]:
    """The local paths of the folder and of its decoder. Other decoders are not downloaded."""
    is_on_hub = target.startswith(HUB_PREFIX)
    if is_on_hub:
        folder = fetch_matching(target, (*_CONFIGS, *_TEXT_FILES))
    elif not os.path.isdir(folder := resolve_file(target, base)):
        raise ConfigError(f"{target!r} is a file; give its folder, and `options: {{model: FILE}}`")
    configs = [_read_json(folder, name) for name in _CONFIGS]
    if not any(configs):
        raise ConfigError(f"{target!r} has no genai_config.json or config.json")
    name = model or configs[0].get("model", {}).get("decoder", {}).get("filename")
    if not name:
        if is_on_hub:
            fetch_matching(target, _USUAL_DECODERS)
        name = next((each for each in _USUAL_DECODERS if Path(folder, each).exists()), None)
    if not name:
        found = sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*.onnx"))
        if len(found) != 1:
            raise ConfigError(
                f"{target!r} has none of {', '.join(_USUAL_DECODERS)}; name its decoder with "
                "`options: {model: FILE}`" + (f"; it has: {', '.join(found)}" if found else "")
            )
        (name,) = found
    address = f"{target.rstrip('/')}/{name}"
    check_file(path := resolve_file(address if is_on_hub else name, folder))
    if is_on_hub:
        fetch_siblings(address, external_locations(path, Cache()))
    return folder, path


def read_export(folder: str) -> Export:
    genai, generation, config = (_read_json(folder, name) for name in _CONFIGS)
    model = genai.get("model", {})
    sources = (model, model.get("decoder", {}), generation, config, config.get("text_config") or {})

    def listed(*keys: str) -> list[Any]:
        return [each[key] for key in keys for each in sources if each.get(key) is not None]

    def first(*keys: str) -> Any:
        return next(iter(listed(*keys)), None)

    if not (tokenizer := _read(folder, "tokenizer.json")):
        raise ConfigError(f"{folder} has no tokenizer.json")
    settings = _read_json(folder, "tokenizer_config.json")
    templates = _read(folder, "chat_template.jinja") or settings.get("chat_template") or []
    if isinstance(templates, str):
        templates = [{"name": "default", "template": templates}]
    special = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    ends = [each if isinstance(each, list) else [each] for each in listed("eos_token_id")]
    fields = {
        "tokenizer": tokenizer,
        "templates": {each["name"]: each["template"] for each in templates},
        "special_tokens": {key: text for key, text in special.items() if isinstance(text, str)},
        "end_tokens": [token for each in ends for token in each],
        "context": first(*_CONTEXT_KEYS),
        "start_token": first("decoder_start_token_id"),
        "suppressed": first("suppress_tokens") or [],
        "suppressed_first": first("begin_suppress_tokens") or [],
        "heads": first("num_key_value_heads", "num_attention_heads"),
        "head_size": first("head_size", "head_dim"),
    }
    try:
        return msgspec.convert(fields, Export)
    except msgspec.ValidationError as error:
        raise ConfigError(f"the config in {folder} cannot be used: {error}") from None


def _read(folder: str, name: str) -> str:
    try:
        return Path(folder, name).read_text("utf-8-sig")
    except FileNotFoundError:
        return ""
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {name} in {folder}: {error}") from None


def _read_json(folder: str, name: str) -> dict[str, Any]:
    try:
        content = json.loads(_read(folder, name)) if Path(folder, name).exists() else {}
    except ValueError as error:
        raise ConfigError(f"{name} in {folder} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{name} in {folder} must hold a JSON object")
    return content
