"""Random pipelines with streams and state, and what plain Python says that they give."""

import shutil
from itertools import islice

import yaml

from . import stream_graph_stages as stages

# An element of the larger size lies in shared memory.
SIZES = [1, 1, 5000]
KINDS = ["source", "shift", "zip", "late", "some", "scan", "sieve", "head", "chain", "pairs"]
KINDS += ["fold", "list", "flat", "endless", "state", "nested", "check"]


class StreamPipeline:
    def __init__(self, random, folder):
        self.random, self.folder = random, folder
        self.modules, self._plain = {}, {}
        self.tensors = ["inputs.x"]
        # Streams with the same value are of one length, and can be zipped.
        self.streams = {}
        self.outputs, self._must_read = {}, []
        self._source()
        for _ in range(random.randint(1, 7)):
            getattr(self, f"_{random.choice(KINDS)}")()
        sources = [*self.streams, *self.tensors[1:]]
        for source in [*self._must_read, sources[-1], *random.choices(sources, k=2)]:
            self.outputs[source.split(".")[0]] = source
        self.always_read = [source.split(".")[0] for source in self._must_read]

    def write(self):
        shutil.copy(stages.__file__, self.folder / "stages.py")
        limits = {"stream_window": self.random.choice([1, 2, 4])}
        config = {"modules": self.modules, "outputs": self.outputs, "limits": limits}
        named = [module.get("worker") for module in self.modules.values()]
        config["workers"] = {name: {} for name in ("one", "two") if name in named}
        (path := self.folder / "pipeline.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        return path

    def evaluate(self, x, state):
        """The outputs as numbers, and the new state. Raises ValueError for a request that fails."""
        values, state = {"inputs.x": x}, dict(state)
        for name, (plain, inputs) in self._plain.items():
            values[f"{name}.y"] = plain(state, *(values[source] for source in inputs))
        return {name: numbers(values[source]) for name, source in self.outputs.items()}, state

    def _module(self, function, inputs, args, **keys):
        worker = self.random.choice(["one", "two", {}, {"replicas": 2}])
        module = {"python": f"stages.py:{function}", "inputs": inputs, "args": args}
        return {**module, "outputs": ["y"], "worker": worker, **keys}

    def _args(self):
        return {"size": self.random.choice(SIZES), "salt": self.random.randint(1, 99)}

    def _add(self, module, plain, like=None):
        """`like` is the stream that it is as long as, True for a new length, None for a tensor."""
        name = f"m{len(self.modules)}"
        self.modules[name] = module
        self._plain[name] = plain, list(module["inputs"].values())
        if like:
            self.streams[f"{name}.y"] = name if like is True else self.streams[like]
        else:
            self.tensors.append(f"{name}.y")
        return f"{name}.y"

    def _stream(self):
        return self.random.choice(list(self.streams))

    def _tensor(self):
        return self.random.choice(self.tensors)

    def _each(self, function, inputs, over, **keys):
        args, call = self._args(), getattr(stages, function)

        def plain(_, *values):
            given = dict(zip(inputs, values, strict=True))
            items = [given | {p: given[p][at] for p in over} for at in range(len(given[over[0]]))]
            is_skipped = [any(value is None for value in item.values()) for item in items]
            pairs = zip(items, is_skipped, strict=True)
            return [None if skipped else call(**item, **args) for item, skipped in pairs]

        module = self._module(function, inputs, args, for_each=over, **keys)
        return self._add(module, plain, inputs[over[0]])

    def _iterate(self, function, inputs, like):
        args, call = self._args(), getattr(stages, function)
        keys = self.random.choice([{}, {}, {"concurrency": 2}])
        module = self._module(function, inputs, args, iterate=list(inputs), **keys)
        finish = list if like else lambda value: value
        self._add(module, lambda _, *values: finish(call(*map(iter, values), **args)), like)

    def _source(self):
        args = self._args() | {"spread": self.random.choice([3, 14])}
        module = self._module("source", {"x": self._tensor()}, args)
        self._add(module, lambda _, x: list(stages.source(x, **args)), True)

    def _endless(self):
        args = self._args()
        module = self._module("source", {"x": self._tensor()}, args)
        source = self._add(module, lambda _, x: list(islice(stages.source(x, **args), 9)), True)
        endless = [source]
        if self.random.random() < 0.5:
            endless.append(self._each("shift", {"x": source}, ["x"]))
        self._iterate("head", {"x": endless[-1]}, True)
        for source in endless:
            del self.streams[source]

    def _shift(self):
        keys = self.random.choice([{}, {"batch": {"max_size": 3}}, {"concurrency": 2}])
        self._each("shift", {"x": self._stream()}, ["x"], **keys)

    def _check(self):
        if self.random.random() < 0.5:
            self._must_read.append(self._each("check", {"x": self._stream()}, ["x"]))
        else:
            self._iterate("check_all", {"x": self._stream()}, None)
            self._must_read.append(self.tensors[-1])

    def _zip(self):
        a = self._stream()
        b = self.random.choice([s for s, like in self.streams.items() if like == self.streams[a]])
        self._each("mix", {"a": a, "b": b}, ["a", "b"])

    def _late(self):
        self._each("mix", {"a": self._stream(), "b": self.tensors[-1]}, ["a"])

    def _scan(self):
        self._iterate("scan", {"x": (x := self._stream())}, x)

    def _sieve(self):
        self._iterate("sieve", {"x": self._stream()}, True)

    def _head(self):
        self._iterate("head", {"x": self._stream()}, True)

    def _chain(self):
        self._iterate("chain", {"a": self._stream(), "b": self._stream()}, True)

    def _pairs(self):
        self._iterate("pairs", {"a": self._stream(), "b": self._stream()}, True)

    def _fold(self):
        self._iterate("fold", {"x": self._stream()}, None)

    def _list(self):
        args = self._args()
        module = self._module("fold", {"x": self._stream()}, args)
        self._add(module, lambda _, x: stages.fold(present(x), **args))

    def _flat(self):
        args = self._args() | {"spread": 3}
        module = self._module("source", {"x": self._stream()}, args, for_each=["x"])
        self._add(
            module,
            lambda _, x: [e for item in present(x) for e in stages.source(item, **args)],
            True,
        )

    def _state(self):
        args, key = self._args(), len(self.modules)
        x = self.random.choice([self._tensor, self._stream])()
        keys = {"outputs": ["y", "so_far"], "state": {"so_far": "so_far"}}
        if is_stream := x in self.streams:
            keys["for_each"] = ["x"]

        def once(state, element):
            if element is None:
                return None
            state[key] = stages.accumulate(element, **args, so_far=state.get(key))["y"]
            return state[key]

        plain = (lambda state, x: [once(state, e) for e in x]) if is_stream else once
        y = self._add(self._module("accumulate", {"x": x}, args, **keys), plain, is_stream and x)
        # An early stop after it would leave its state wherever it had got to.
        self._must_read.append(y)

    def _inner(self, modules, x, **keys):
        name = f"inner{len(self.modules)}.yaml"
        config = {"modules": modules, "outputs": {"y": f"{list(modules)[-1]}.y"}}
        for module in modules.values():
            module["worker"] = {}
        (self.folder / name).write_text(yaml.safe_dump(config, sort_keys=False))
        return {"pipeline": name, "inputs": {"x": x}, **keys}

    def _some(self):
        args, x = self._args(), self._stream()
        odd = self._module("is_odd", {"x": "inputs.x"}, {})
        shift = self._module("shift", {"x": "inputs.x"}, args, when="odd.y")

        def once(element):
            is_run = element is not None and stages.is_odd(element)
            return stages.shift(element, **args) if is_run else None

        module = self._inner({"odd": odd, "shift": shift}, x, for_each=["x"])
        self._add(module, lambda _, x: list(map(once, x)), x)

    def _nested(self):
        """For each element, a source and its reader."""
        args, is_flat = self._args(), self.random.random() < 0.5
        function, x = "scan" if is_flat else "fold", self._stream()
        source = self._module("source", {"x": "inputs.x"}, args | {"spread": 4})
        reader = self._module(function, {"x": "source.y"}, args, iterate=["x"])

        def once(element):
            return getattr(stages, function)(stages.source(element, **args, spread=4), **args)

        module = self._inner({"source": source, "reader": reader}, x, for_each=["x"])
        if is_flat:
            self._add(module, lambda _, x: [e for item in present(x) for e in once(item)], True)
        else:
            self._add(module, lambda _, x: [e if e is None else once(e) for e in x], x)


def present(elements):
    return [element for element in elements if element is not None]


def numbers(value):
    return list(map(stages.number, present(value))) if type(value) is list else stages.number(value)
