"""Starts a server on the embed pipeline, ranks sentences against a query, and stops the server."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import stagewise

QUERY = "How do I keep my houseplants alive?"
SENTENCES = [
    "The central bank left interest rates unchanged.",
    "Water a potted plant when its soil feels dry.",
    "The striker scored twice in the second half.",
    "Most indoor plants want bright, indirect light.",
    "The night train leaves from platform four.",
]
COMMAND = str(Path(sys.executable).with_name("stagewise"))


@contextmanager
def serving(config: Path) -> Iterator[str]:
    """Runs `stagewise serve` on a free port, and gives its address."""
    command = [COMMAND, "serve", str(config), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stdout or ():
                if line.startswith("listening on "):
                    yield line.split()[-1]
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    query = parser.parse_args().query

    config = Path(__file__).with_name("pipeline.yaml")
    with serving(config) as address, stagewise.Client(address) as client:
        vectors = client.pipeline("embed").infer({"text": [query, *SENTENCES]})["embedding"]

    print(query)
    for similarity, sentence in sorted(
        zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True
    ):
        print(f"  {similarity:5.2f}  {sentence}")

    serve = [os.path.relpath(COMMAND), "serve", os.path.relpath(config), "--rest-port", "8000"]
    body = json.dumps({"model": "embed", "input": "a cat"})
    print("\nTo serve it under OpenAI's embeddings API, and call it:")
    print(f"  {shlex.join(serve)}")
    print(f"  curl localhost:8000/v1/embeddings -H 'Content-Type: application/json' -d '{body}'")


if __name__ == "__main__":
    main()
