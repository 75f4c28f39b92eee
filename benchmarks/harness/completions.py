"""A client that times each token of OpenAI's streaming completions, and the loads made with it."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

import httpx
import numpy as np

from .processes import BenchError

AT_ONCE, TOKENS = 16, 64
FILLER = "The ferry left the harbour at dawn, and the gulls followed it out to sea. "


@dataclass
class Reply:
    """What has come of one request so far. Times are by `perf_counter`."""

    start: float = field(default_factory=perf_counter)
    times: list[float] = field(default_factory=list)
    text: str = ""
    tokens: int = 0


def prompt_of(number: int) -> str:
    """21 to 28 tokens. No cache holds its beginning, and no reply to it ends early."""
    return f"{str(number)[::-1]}. The {'very ' * (number % 8)}first thousand numbers: 1, 2, 3, 4,"


class Completions:
    """Each load gives its figures by name. `turn` picks the prompts."""

    def __init__(self, port: int) -> None:
        url = f"http://127.0.0.1:{port}"
        # llama.cpp's server may close a connection that has carried a stream.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.AsyncClient(base_url=url, timeout=120, trust_env=False, limits=limits)
        self.lone_texts: list[str] = []

    async def ask(
        self, prompt: str, tokens: int, watch: Callable[[Reply], object] = lambda reply: None
    ) -> Reply:
        body = {"model": "chat", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        reply = Reply()
        async with self.http.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line.removeprefix("data: "))
                reply.tokens = (event.get("usage") or {}).get("completion_tokens", reply.tokens)
                if text := "".join(choice["text"] for choice in event.get("choices", ())):
                    reply.times.append(perf_counter())
                    reply.text += text
                    watch(reply)
        if not reply.tokens or not reply.times:
            raise BenchError(f"the reply to {prompt[:60]!r} is empty, or broke off")
        return reply

    async def alone(self, turn: int) -> dict[str, float]:
        reply = await self.ask(prompt_of(100 + turn), TOKENS)
        self.lone_texts.append(reply.text)
        return {
            "first_ms": 1e3 * (reply.times[0] - reply.start),
            "token_ms": 1e3 * (reply.times[-1] - reply.times[0]) / (reply.tokens - 1),
            "rate": reply.tokens / (reply.times[-1] - reply.start),
        }

    async def loaded(self, turn: int) -> dict[str, float]:
        prompts = [prompt_of(200 + turn * AT_ONCE + index) for index in range(AT_ONCE)]
        replies = await asyncio.gather(*(self.ask(prompt, TOKENS) for prompt in prompts))
        seconds = max(each.times[-1] for each in replies) - replies[0].start
        return {
            "first_ms": 1e3 * np.median([each.times[0] - each.start for each in replies]),
            "rate": sum(each.tokens for each in replies) / seconds,
        }

    async def joining(self, turn: int) -> dict[str, float]:
        """The gaps in one reply while a prompt of 500 tokens is read. Ends by hanging up."""
        news: asyncio.Queue[Reply] = asyncio.Queue()
        async with asyncio.TaskGroup() as tasks, asyncio.timeout(120):
            talking = tasks.create_task(self.ask(prompt_of(700 + turn), 400, news.put_nowait))
            running = await news.get()
            before = len(running.times)
            long = await self.ask(f"{turn} {FILLER * 28}Then", 1)
            while running.times[-1] < long.times[0] and not talking.done():
                await news.get()
            talking.cancel()
        gaps = 1e3 * np.diff(running.times[before - 1 :])
        return {"longest_gap_ms": gaps.max(), "first_ms": 1e3 * (long.times[0] - long.start)}
