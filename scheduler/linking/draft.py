"""A pipeline as its file gives it, before bindings are resolved and types checked."""

from dataclasses import dataclass, field

from ..graph import INPUTS, Batch, Binding, ModuleSpec, State, Traits, split_source
from ..signature import Signature, TensorType
from ..values import Value
from .report import KeyPath, Report


@dataclass
class DraftModule:
    # Its name is the module's full path.
    spec: ModuleSpec
    key_path: KeyPath
    # Sources as typed: local module names, and perhaps indexes for outputs.
    inputs: dict[str, Binding]
    # None for a module that could not be inspected, a mistake that has been reported.
    signature: Signature | None = None
    body: "Draft | None" = None
    worker: str | None = None
    timeout_s: float | None = None
    side_effects: bool = False
    stateful: bool = False
    batch: Batch | None = None
    # Where `batch` was written, if that is on a pipeline around the module.
    batch_from: tuple[Report, KeyPath] | None = None
    for_each: tuple[str, ...] = ()
    when: str | None = None
    when_expected: bool = True
    traits: Traits = field(default_factory=Traits)
    iterate: tuple[str, ...] = ()
    # By input. Each is also in `inputs`, with no source.
    state: dict[str, State] = field(default_factory=dict)
    per_session: bool = False
    concurrency: int | None = None

    @property
    def name(self) -> str:
        return self.spec.name

    def needs(self) -> dict[str, KeyPath]:
        """The modules that this one reads, each with a place where it does."""
        needs: dict[str, KeyPath] = {}
        for port, binding in self.inputs.items():
            for index, source in enumerate(binding):
                needs.setdefault(split_source(source)[0], (*self.key_path, "inputs", port, index))
        if self.when:
            needs.setdefault(split_source(self.when)[0], (*self.key_path, "when"))
        needs.pop(INPUTS, None)
        return needs


@dataclass
class Draft:
    name: str
    # The path of the module that includes this file, with a closing slash; empty for the root.
    prefix: str
    report: Report
    # None if the file leaves its inputs to be found from the bindings.
    declared_inputs: dict[str, TensorType] | None
    # By local name.
    modules: dict[str, DraftModule]
    outputs: dict[str, Binding]
    params: dict[str, str]
    # Filled by `infer_inputs`: the types, and for those not declared, who asked for them.
    inputs: dict[str, TensorType] = field(default_factory=dict)
    inferred_from: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Value] = field(default_factory=dict)
