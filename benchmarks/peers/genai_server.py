"""onnxruntime-genai's own loop, one request at a time, behind a bare streaming completions API."""

import json
import os
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer

import onnxruntime_genai as genai


def load(folder: str) -> genai.Model:
    # By default it takes half of the cores.
    options = {"intra_op_num_threads": len(os.sched_getaffinity(0))}
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return genai.Model(config)


def greedy(model: genai.Model, prompt: list[int], max_tokens: int) -> Iterator[int]:
    params = genai.GeneratorParams(model)
    params.set_search_options(do_sample=False, max_length=len(prompt) + max_tokens)
    generator = genai.Generator(model, params)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
        yield int(generator.get_next_tokens()[0])


def serve(model: genai.Model, port: int) -> None:
    tokenizer = genai.Tokenizer(model)

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            prompt, text, count = tokenizer.encode(body["prompt"]), tokenizer.create_stream(), 0
            for token in greedy(model, prompt, body["max_tokens"]):
                count += 1
                self.send({"choices": [{"text": text.decode(token)}]})
            self.send({"choices": [], "usage": {"completion_tokens": count}})

        def send(self, event: object) -> None:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    serve(load(sys.argv[1]), int(sys.argv[2]))
