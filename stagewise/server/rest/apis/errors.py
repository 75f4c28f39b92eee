"""Errors in the forms that OpenAI's and Cohere's clients read."""

from ....scheduler.errors import StagewiseError
from ..errors import message_of, type_of


def openai_error(error: StagewiseError) -> object:
    return {"error": {**cohere_error(error), "param": None, "code": None}}


def cohere_error(error: StagewiseError) -> dict[str, object]:
    module = getattr(error, "module", None) or None
    return {"message": message_of(error), "type": type_of(error), "module": module}
