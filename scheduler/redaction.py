"""Keeps the values of a pipeline file's variables out of messages."""

import re
from collections.abc import Mapping

# A shorter value is hidden only where it stands alone: "test" must not spoil "latest".
DISTINCTIVE_LENGTH = 8


class Redactor:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        """`secrets` gives what to show in place of each text."""
        self._secrets = dict(secrets)
        longest_first = sorted(secrets, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(_pattern_of, longest_first)))

    def redact(self, message: str) -> str:
        if not self._secrets:
            return message
        return self._pattern.sub(lambda match: self._secrets[match[0]], message)


def _pattern_of(secret: str) -> str:
    pattern = re.escape(secret)
    if len(secret) < DISTINCTIVE_LENGTH:
        if secret[0].isalnum():
            pattern = rf"(?<![^\W_]){pattern}"
        if secret[-1].isalnum():
            pattern = rf"{pattern}(?![^\W_])"
    return pattern
