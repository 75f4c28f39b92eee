"""The chat model's messages and history, and its reply cut into pieces to be spoken."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Messages = list[dict[str, str]]

WORD = re.compile(r"\s*\S{1,100}\s|\s*\S{100}")
SENTENCE_END = re.compile(r"""[.!?]["')]*\s$|\n$""")
# An initial, a title, or the number of a list's item.
ABBREVIATION = re.compile(r"\s*(([A-Za-z]\.)+|(Mr|Mrs|Ms|Dr|St|\d\d?)\.) ")
# Nothing is heard until the first piece is complete, so that one is kept short.
FIRST_WORDS, MAX_WORDS = 6, 40


def prompt(question: Array, history: Messages, system: str) -> Messages:
    asked = {"role": "user", "content": question.item()}
    return [{"role": "system", "content": system}, *history, asked]


def remember(messages: Messages, reply: list[Array], max_characters: int) -> Messages:
    """The oldest turns are forgotten, so that the prompt always fits the model's context."""
    answer = {"role": "assistant", "content": "".join(piece.item() for piece in reply)}
    history = [*messages[1:], answer]
    while len(str(history)) > max_characters:
        del history[:2]
    return history


def words_of(text: Iterable[Array]) -> Iterator[str]:
    """Each word with the space after it, however the text arrives."""
    rest = ""
    for piece in text:
        rest += piece.item()
        while word := WORD.match(rest):
            yield word[0]
            rest = rest[word.end() :]
    yield rest


def sentences(text: Iterator[Array]) -> Iterator[str]:
    words, limit = [], FIRST_WORDS
    for word in words_of(text):
        words.append(word)
        if len(words) == limit or (SENTENCE_END.search(word) and not ABBREVIATION.fullmatch(word)):
            yield "".join(words)
            words, limit = [], MAX_WORDS
    if (rest := "".join(words)).strip():
        yield rest
