"""Starts small pipelines. If STAGEWISE_TEST_RAY holds an address, they run on that cluster."""

import os
import shutil
import time

import pytest
import yaml
from support import behaviour_stages, stream_stages

import stagewise

from .waiting import wait_until

RAY_ADDRESS = os.environ.get("STAGEWISE_TEST_RAY")
MODES = ["parallel"] if RAY_ADDRESS else ["parallel", "serial"]
in_both_modes = pytest.mark.parametrize("mode", MODES)


def module(function, inputs=None, **keys):
    """A module of `behaviour_stages` with the one output `y`."""
    return {
        "python": f"stages.py:{function}",
        "inputs": {"x": "inputs.x"} if inputs is None else inputs,
        "outputs": ["y"],
        **keys,
    }


def streaming(function, x="inputs.x", **keys):
    """A module of `stream_stages`, by default with the one input `x` and the one output `y`."""
    return {**module(function, {"x": x}), "python": f"streaming.py:{function}", **keys}


class Bench:
    """A folder for one test's pipelines, and for what their modules write."""

    def __init__(self, folder):
        self.folder = folder
        self.args = {"folder": str(folder)}
        self.pipelines = []
        shutil.copy(behaviour_stages.__file__, folder / "stages.py")
        shutil.copy(stream_stages.__file__, folder / "streaming.py")

    def write(self, modules, outputs=None, name="pipeline", **keys):
        config = {"modules": modules, "outputs": outputs or {"y": f"{list(modules)[-1]}.y"}, **keys}
        if RAY_ADDRESS and name == "pipeline":
            config["cluster"] = {"ray": RAY_ADDRESS}
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(config, sort_keys=False))
        return path

    def start(self, modules, outputs=None, *, mode="parallel", **keys):
        self.pipelines.append(stagewise.Pipeline(self.write(modules, outputs, **keys), mode=mode))
        return self.pipelines[-1]

    def lines(self, name="log"):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def hold(self, pipeline, x=-1, name="log"):
        """Runs a request that stays in a gated module until `open_gate`."""
        before = len(self.lines(name))
        ticket = pipeline.run({"x": x})
        wait_until(lambda: len(self.lines(name)) > before)
        return ticket

    def open_gate(self):
        # `run` may return before its request is queued, and `stats` is answered after that.
        for pipeline in self.pipelines:
            pipeline.stats()
        if RAY_ADDRESS:
            # A cancel may still be on its way to an actor, and nothing tells when it has arrived.
            time.sleep(1)
        (self.folder / "gate").touch()

    def close(self):
        (self.folder / "gate").touch()
        for pipeline in self.pipelines:
            pipeline.stop(drain=False)
