"""Random pipelines that use every feature together, and a plain loop that runs them."""

import functools

import numpy as np
import yaml
from support import graph_stages as stages
from support.models import binary_model

# A row of the second width is too large to ride in a message.
WIDTHS = (2, 4200)
TENSOR = {"dtype": "int64", "shape": [-1, -1]}
PREFIX = "support.graph_stages:"


class RandomPipeline:
    def __init__(self, random, folder, *, onnx=False, timeouts=False, name="main", depth=0):
        self.random, self.folder, self.name, self.depth = random, folder, name, depth
        self.onnx, self.timeouts = onnx, timeouts
        self.modules, self.nested, self.params = {}, {}, {}
        self.sources, self.flags = ["inputs.x", "inputs.extra"], []
        for number in range(random.randint(1, 3 if depth else 8)):
            self._add(f"m{number}")
        self.outputs = {f"o{n}": self._binding() for n in range(random.randint(0, 2))}
        self.outputs["last"] = [self.sources[-1]] + (["inputs.x"] if depth else [])
        if depth:
            self.outputs = {"last": self.outputs["last"]}

    def write(self, **extra):
        config = {
            "inputs": {
                "x": dict(TENSOR),
                "extra": {**TENSOR, "optional": True},
                "number": {"dtype": "int64", "shape": [], "default": -1},
            },
            "modules": dict(self.random.sample(list(self.modules.items()), len(self.modules))),
            "outputs": self.outputs,
            **extra,
        }
        workers = {"one": {}, "two": {"replicas": 2}}
        used = {module.get("worker") for module in self.modules.values()}
        config["workers"] = {name: worker for name, worker in workers.items() if name in used}
        config["params"] = self.params
        path = self.folder / f"{self.name}.yaml"
        path.write_text(yaml.safe_dump(config, sort_keys=False))
        return path

    def _binding(self):
        recent = self.sources[-2:] if self.random.random() < 0.6 else self.sources
        first = self.random.choice(recent)
        if first != "inputs.x" and self.random.random() < 0.3:
            return [first, "inputs.x"]
        return [first]

    def _add(self, name):
        random = self.random
        kinds = ["mix"] * 3 + ["fussy", "fork", "flag", "flag", "sequence"]
        kinds += ["onnx"] * 6 * self.onnx + ["nested"] * 2 * (self.depth < 2)
        kinds += ["effect", "effect", "offset"] * (self.depth == 0)
        kind = random.choice(kinds)
        module = {"inputs": {"a": self._binding()}, "outputs": {"y": dict(TENSOR)}}
        outputs = ["y"]
        if kind == "flag":
            module |= {"python": PREFIX + "is_even", "outputs": ["y"]}
            self.modules[name] = self._place(module)
            self.flags.append(f"{name}.y")
            return
        if kind == "sequence":
            self._add_sequence(name)
            return
        if kind == "onnx":
            binary_model(self.folder / "add.onnx", dtype="int64", shape=["n", "w"])
            other = self._binding() if random.random() < 0.3 else ["inputs.x"]
            module = {"onnx": "add.onnx", "inputs": {**module["inputs"], "b": other}}
        elif kind == "nested":
            inner = self.nested[name] = RandomPipeline(
                random, self.folder, onnx=self.onnx, name=self.name + name, depth=self.depth + 1
            )
            inputs = {"x": self._binding()}
            if random.random() < 0.5:
                inputs["extra"] = self._binding()
            module, outputs = {"pipeline": inner.write().name, "inputs": inputs}, ["last"]
        elif kind == "offset":
            module["python"] = PREFIX + "Offset"
            self.params.setdefault("offset", name)
        else:
            module["python"] = PREFIX + kind
            if kind == "mix":
                module["args"] = {"k": random.randint(2, 9)}
                module["inputs"]["b"] = self._binding()
            elif kind == "fork":
                module["outputs"]["z"], outputs = dict(TENSOR), ["y", "z"]
            elif kind == "effect":
                module["args"] = {"label": name}
                module["inputs"]["number"] = ["inputs.number"]
                module[random.choice(["side_effects", "stateful"])] = True
        self.modules[name] = self._place(self._decorate(module, kind))
        self.sources += [f"{name}.{output}" for output in outputs]

    def _add_sequence(self, name):
        source = self._binding()
        items = {"y": {**TENSOR, "sequence": True}}
        parts = {
            "a": {"python": PREFIX + "explode", "inputs": {"a": source}, "outputs": items},
            "b": {
                "python": PREFIX + "fussy",
                "inputs": {"a": [f"{name}a.y"]},
                "outputs": {"y": dict(TENSOR)},
                "for_each": ["a"],
                "batch": {"max_size": self.random.randint(1, 4)},
            },
            "c": {
                "python": PREFIX + "stack",
                "inputs": {"items": [f"{name}b.y"], "like": list(source)},
                "outputs": {"y": dict(TENSOR)},
            },
        }
        self.modules |= {name + letter: self._place(part) for letter, part in parts.items()}
        self.sources.append(f"{name}c.y")

    def _decorate(self, module, kind):
        random, odds = self.random, 0.1 if kind == "onnx" else 0.3
        if self.flags and random.random() < 2 * odds:
            module["when"] = random.choice(["", "not "]) + random.choice(self.flags)
        if random.random() < odds:
            module["for_each"] = [port for port in module["inputs"] if port != "number"]
        if random.random() < odds and kind not in ("nested", "effect"):
            module["batch"] = {
                "max_size": random.randint(2, 6),
                "max_wait_ms": random.choice([0, 2]),
            }
        if self.timeouts and random.random() < 0.15:
            module["timeout_ms"] = 500
        return module

    def _place(self, module):
        choices = ["one"] if module.get("stateful") else ["one", "two", None]
        if not self.depth and (worker := self.random.choice(choices)):
            module["worker"] = worker
        return module

    def evaluate(self, inputs, outputs=None, offset=0):
        """What the contract says the result is. Raises ValueError where a module would."""

        def read(binding):
            values = [source_value(source) for source in binding]
            return next((value for value in values if value is not None), None)

        def source_value(source):
            module, port = source.split(".")
            return inputs.get(port) if module == "inputs" else results_of(module).get(port)

        @functools.cache
        def results_of(name):
            module = self.modules[name]
            given = {port: read(binding) for port, binding in self._needed(name).items()}
            each = module.get("for_each", [])
            if when := module.get("when"):
                flag = source_value(when.removeprefix("not "))
                if flag is None or bool(flag) == when.startswith("not "):
                    return {}
            tolerated = {"extra"} if "pipeline" in module else {"b"} if "args" in module else set()
            if any(v is None and (p in each or p not in tolerated) for p, v in given.items()):
                return {}
            if not each:
                return self._call(name, given, offset)
            is_sequence = isinstance(given[each[0]], list)
            items = [
                {**given, **{p: given[p][i] if is_sequence else given[p][i : i + 1] for p in each}}
                for i in range(len(given[each[0]]))
            ]
            rows = [self._call(name, item, offset) for item in items]
            columns = {port: [row[port] for row in rows] for port in (rows[0] if rows else "y")}
            return columns if is_sequence else {p: np.concatenate(c) for p, c in columns.items()}

        for name, module in self.modules.items():
            if module.get("side_effects") or module.get("stateful"):
                results_of(name)
        results = {name: read(self.outputs[name]) for name in outputs or self.outputs}
        return {name: value for name, value in results.items() if value is not None}

    def _needed(self, name):
        """A module's bindings, less an optional one that nothing in a nested pipeline needs."""
        module = self.modules[name]
        is_idle = name in self.nested and not self.nested[name]._reads_extra()
        skipped = {"extra"} - set(module.get("for_each", [])) if is_idle else set()
        return {port: binding for port, binding in module["inputs"].items() if port not in skipped}

    def _reads_extra(self):
        sources = list(self.outputs["last"])
        for source in sources:
            if (name := source.split(".")[0]) != "inputs":
                sources += [each for binding in self._needed(name).values() for each in binding]
                sources += self.modules[name].get("when", "").split()[-1:]
        return "inputs.extra" in sources

    def _call(self, name, given, offset):
        module = self.modules[name]
        if "pipeline" in module:
            return self.nested[name].evaluate(given)
        if "onnx" in module:
            return {"y": given["a"] + given["b"]}
        function = module["python"].removeprefix(PREFIX)
        if function == "Offset":
            return {"y": given["a"] + (offset if self.params["offset"] == name else 0)}
        if function == "effect":
            return {"y": given["a"] + 5}
        result = getattr(stages, function)(**given, **module.get("args", {}))
        return dict(zip("yz", result, strict=True)) if function == "fork" else {"y": result}

    def request(self, random, number):
        """Inputs, and a choice of outputs."""
        shape = random.choice([1, 1, 2, 3, 11]), random.choice(WIDTHS)
        x = np.random.default_rng(random.getrandbits(32)).integers(0, 1000, shape)
        if random.random() < 0.1:
            x[-1, -1] = stages.POISON
        inputs = {"x": x, "number": np.array(number)}
        if random.random() < 0.6:
            inputs["extra"] = x[::-1] % 7
        chosen = [name for name in self.outputs if random.random() < 0.5]
        return inputs, chosen if chosen and random.random() < 0.4 else None


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype
        assert np.array_equal(actual[name], value), name
