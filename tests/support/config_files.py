"""Writes pipeline files into a folder that has a few small modules, and loads them."""

import re
from textwrap import dedent

import pytest
from support.models import text_model

from stagewise import ConfigError
from stagewise.executor.config.loader import load_graph

STAGES = """
def one(x): return x
def two(a, b): return a
def maybe(x, extra=None): return x
def anything(**keywords): return 0

class Tunable:
    def __call__(self, x): return x
    def set_params(self, params): pass
"""

MODELS = {
    "rows": """g (float[n, 3] x) => (float[n, 3] y, float[n, 3] z) <float w = {2}>
        { y = Mul(x, w) z = Abs(x) }""",
    "single": "g (float[1, 3] x) => (float[1, 3] y) <float w = {2}> { y = Mul(x, w) }",
    "tokens": "g (int64[n, length] ids) => (int64[n, length] y) { y = Neg(ids) }",
    "doubled": "g (int64[n, length] ids) => (int64[n, twice] y) { y = Concat<axis=1>(ids, ids) }",
}


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.write("stages.py", STAGES)
        for name, text in MODELS.items():
            text_model(folder / f"{name}.onnx", text)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
        return path

    def load(self, content, mode="serial"):
        return load_graph(self.write("main.yaml", content), mode=mode)

    def errors(self, content, mode="serial"):
        """Each mistake's text, with paths relative to the folder."""
        with pytest.raises(ConfigError) as caught:
            self.load(content, mode)
        return re.split(r"\n(?! )", str(caught.value).replace(f"{self.folder}/", ""))

    def error(self, content, mode="serial"):
        """The only mistake."""
        errors = self.errors(content, mode)
        assert len(errors) == 1, errors
        return errors[0]


def chain(count, module="python: 'stages.py:one', outputs: [y]", source="m{}.y"):
    """Modules in a row, last first: the worst order for a loader that recurses."""
    lines = ["modules:"]
    for index in reversed(range(count)):
        bound = source.format(index - 1) if index else "inputs.x"
        lines.append(f"  m{index}: {{{module}, inputs: {{x: {bound}}}}}")
    return "\n".join([*lines, f"outputs: {{y: m{count - 1}.y}}"])
