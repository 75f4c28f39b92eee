"""Links a draft into a graph: resolves bindings, orders modules and checks types.

Linking goes on past a mistake, with an unknown type in place of what is wrong. The graph that
comes out means something only if nothing was reported.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from ..graph import (
    INPUTS,
    Binding,
    Condition,
    Graph,
    Module,
    can_be_skipped,
    source_of,
    split_source,
)
from ..signature import Signature, TensorType
from . import batching, for_each, ports, streams
from .draft import Draft, DraftModule
from .order import dependency_order
from .report import KeyPath, did_you_mean, listing
from .sources import Source, Sources
from .state import link_state
from .tensor_types import UNKNOWN, common, filled, gathered, item_of, with_any_rows

_MAX_CYCLE_SHOWN = 40


def link(draft: Draft) -> Graph:
    """The graph of a draft whose signatures and input types are in place."""
    return for_each.with_wanted_types(_Linker(draft, {}).link())


class _Linker:
    def __init__(self, draft: Draft, given: Mapping[str, TensorType]) -> None:
        """`given` is what the including module binds, `optional` where it can be absent."""
        self._draft = draft
        self._report = draft.report
        inputs = {name: filled(t, given.get(name, UNKNOWN)) for name, t in draft.inputs.items()}
        self._streams = {name for name in inputs if given.get(name, UNKNOWN).stream}
        self._sources = Sources(draft, self._marked(inputs))
        self._modules: dict[str, Module] = {}
        self._zips = streams.Zips(self._report)
        self._absent = {
            source_of(INPUTS, name)
            for name, port in inputs.items()
            if port.optional and given.get(name, port).optional
        }
        self._absent -= draft.defaults.keys()

    def _marked(self, inputs: Mapping[str, TensorType]) -> dict[str, TensorType]:
        return {name: replace(t, stream=name in self._streams) for name, t in inputs.items()}

    def link(self) -> Graph:
        draft = self._draft
        self._report.begin_use()
        for name, module in draft.modules.items():
            # Until a module is linked, which in a cycle is too late, only its ports' names count.
            if module.signature:
                names = dict.fromkeys(module.signature.outputs, UNKNOWN)
                self._sources.provide(name, names, module.signature.refused)
            elif module.traits.outputs_are_declared and module.spec.outputs:
                self._sources.provide(name, module.spec.outputs, {})
        for name in self._order():
            self._link_module(name, draft.modules[name])
        outputs, output_types = self._link_outputs()
        self._check_modules()
        return Graph(
            draft.name,
            self._marked(draft.inputs),
            self._modules,
            outputs,
            output_types,
            draft.defaults,
            params=self._link_params(),
        )

    def _order(self) -> list[str]:
        modules = self._draft.modules
        needs = {name: module.needs() for name, module in modules.items()}
        order, cycles = dependency_order(needs)
        for cycle in cycles:
            flow = [self._draft.prefix + name for name in (cycle[0], *reversed(cycle))]
            if len(flow) > _MAX_CYCLE_SHOWN:
                flow[_MAX_CYCLE_SHOWN // 2 : -_MAX_CYCLE_SHOWN // 2] = ["..."]
            self._report.error(
                needs[cycle[0]][cycle[1 % len(cycle)]],
                f"modules feed each other in a cycle: {' -> '.join(flow)}",
                "a pipeline has no cycles; a loop belongs inside a module",
            )
        return order

    def _link_module(self, name: str, draft: DraftModule) -> None:
        bound = {
            port: self._sources.resolve(
                binding, (*draft.key_path, "inputs", port), f"module {draft.name!r} input {port!r}"
            )
            for port, binding in draft.inputs.items()
        }
        wholes = {port: self._type_of(sources) for port, sources in bound.items()}
        ports.check_for_each(draft, wholes, self._report)
        when = self._link_condition(draft)
        for port, sources in bound.items():
            streams.check_binding(sources, (*draft.key_path, "inputs", port), self._report)
        # Under `for_each`, any other stream comes as a list.
        given = {
            port: item_of(t)
            if port in (*draft.for_each, *draft.iterate)
            else replace(t, stream=t.stream and not draft.for_each)
            for port, t in wholes.items()
        }
        if draft.batch:
            shared = draft.batch.shared
            given = {port: t if port in shared else with_any_rows(t) for port, t in given.items()}

        signature, body = draft.signature, None
        if draft.body:
            body = _Linker(draft.body, given).link()
            if not draft.body.report.is_damaged(("outputs",)):
                signature = Signature(body.inputs, body.output_types)
        if signature is None:
            return
        if not (draft.body and draft.body.report.is_damaged((INPUTS,))):
            ports.check_input_names(draft, signature, self._report)
        inputs = dict(signature.inputs)
        for port, sources in bound.items():
            for source in sources:
                wanted = signature.inputs.get(port, UNKNOWN)
                ports.check_input_type(self._draft, draft, port, wanted, source)
            inputs[port] = filled(inputs.get(port, UNKNOWN), given[port])

        streams.check_module(draft, signature, wholes, self._report)
        streamed = streams.stream_outputs(draft, signature, wholes)
        self._zips.add(draft, bound, streamed)
        state = link_state(draft, signature, streamed, self._report)
        inputs |= {port: replace(each.type, optional=True) for port, each in state.items()}
        inner = body.modules.values() if body else ()
        module = Module(
            draft.spec,
            replace(signature, inputs=inputs),
            {port: _binding(sources) for port, sources in bound.items()},
            worker=draft.worker,
            timeout_s=draft.timeout_s,
            side_effects=draft.side_effects or any(each.side_effects for each in inner),
            stateful=draft.stateful or any(each.stateful for each in inner),
            batch=None if streams.why_not_batched(draft, signature) else draft.batch,
            for_each=tuple(dict.fromkeys(draft.for_each)),
            when=when,
            body=body,
            location=str(self._report.locate(draft.key_path, key=True)),
            traits=draft.traits,
            iterate=tuple(dict.fromkeys(draft.iterate)),
            streams=streamed,
            state=state,
            keeps_state=bool(state) or any(each.keeps_state for each in inner),
            per_session=draft.per_session or any(each.per_session for each in inner),
            concurrency=draft.concurrency,
            calls_at_once=1 if body else draft.concurrency or 1,
        )
        self._modules[module.name] = module
        self._provide_outputs(name, module, draft.key_path, wholes)

    def _type_of(self, sources: list[Source]) -> TensorType:
        can_be_absent = self._absent.issuperset(_binding(sources))
        return replace(common([source.type for source in sources]), optional=can_be_absent)

    def _link_condition(self, draft: DraftModule) -> Condition | None:
        if draft.when is None:
            return None
        consumer = f"the `when` of module {draft.name!r}"
        (source,) = self._sources.resolve((draft.when,), (*draft.key_path, "when"), consumer)
        ports.check_condition(draft, source, self._report)
        return Condition((source.name,), draft.when_expected)

    def _provide_outputs(
        self, name: str, module: Module, key_path: KeyPath, wholes: Mapping[str, TensorType]
    ) -> None:
        outputs = module.signature.outputs
        if module.for_each:
            kinds = {wholes.get(port, UNKNOWN).sequence for port in module.for_each}
            as_sequence = True if True in kinds else None if None in kinds else False
            for port in (
                port for port, output in outputs.items() if output.sequence and not output.stream
            ):
                self._report.error(
                    (*key_path, "for_each"),
                    f"module {module.name!r} gives a sequence as {port!r} for each item, "
                    "and sequences cannot be nested",
                )
            outputs = {port: gathered(output, as_sequence) for port, output in outputs.items()}
        elements = module.signature.outputs
        outputs = outputs | {
            p: replace(elements[p], sequence=True, stream=True) for p in module.streams
        }
        self._sources.provide(name, outputs, module.signature.refused)
        skippable = can_be_skipped(module, self._absent)
        self._absent.update(
            source_of(module.name, port) for port, t in outputs.items() if skippable or t.optional
        )

    def _link_outputs(self) -> tuple[dict[str, Binding], dict[str, TensorType]]:
        bindings, types = {}, {}
        for name, binding in self._draft.outputs.items():
            sources = self._sources.resolve(binding, ("outputs", name), f"output {name!r}")
            streams.check_binding(sources, ("outputs", name), self._report)
            bindings[name] = _binding(sources)
            types[name] = self._type_of(sources)
            is_intended = _is_unchecked(bindings[name], self._modules)
            if types[name].optional and not self._draft.prefix and not is_intended:
                self._report.warn(
                    ("outputs", name),
                    f"output {name!r} can be absent, and is then left out of the result; "
                    "bind it to a list to give it a fallback",
                )
        return bindings, types

    def _check_modules(self) -> None:
        """The checks that need to know which outputs are read."""
        for draft in self._draft.modules.values():
            if (module := self._modules.get(draft.name)) is None:
                continue
            read = [
                port
                for port in module.signature.outputs
                if source_of(module.name, port) in self._sources.read
                or any(port == each.output for each in module.state.values())
            ]
            if not module.body and not batching.check(self._draft, draft, module, read):
                self._modules[draft.name] = replace(module, batch=None)
            for port in for_each.filtered_outputs(module):
                if port in read and not module.streams:
                    self._report.warn(
                        (*draft.key_path, "for_each"),
                        f"module {module.name!r} drops the rows for which {port!r} is absent, so "
                        "it may not line up with other outputs; a fallback for it keeps every row",
                    )
            if not read and not module.always_runs:
                self._report.warn(
                    draft.key_path,
                    f"module {module.name!r} feeds nothing, so it never runs; "
                    "`side_effects: true` keeps it",
                )

    def _link_params(self) -> dict[str, str]:
        prefix = self._draft.prefix
        params = {}
        for module in self._modules.values():
            params.update(module.body.params if module.body else {})
        for group, path in self._draft.params.items():
            self._check_param_group(group, path)
            params[prefix + group] = prefix + path
        return params

    def _check_param_group(self, group: str, path: str) -> None:
        subject = f"parameter group {group!r} names module {path!r}"
        draft: Draft | None = self._draft
        module = None
        for name in path.split("/"):
            modules = draft.modules if draft else {}
            if name not in modules:
                unread = draft.report.is_damaged(("modules",)) if draft else _is_unread(module)
                if not unread:
                    self._report.error(
                        ("params", group),
                        f"{subject}, which does not exist",
                        f"the modules are: {listing(modules)}",
                        did_you_mean(self._report.guess(name, modules)),
                    )
                return
            module = modules[name]
            draft = module.body
        if draft:
            advice = f"name a module inside it, as {path}/MODULE"
            self._report.error(("params", group), f"{subject}, which is a pipeline", advice)
        elif module and module.signature and not module.signature.accepts_params:
            self._report.error(
                ("params", group),
                f"{subject}, which has no parameters",
                module.traits.params_advice,
            )


def _is_unread(module: DraftModule | None) -> bool:
    return module is not None and module.signature is None and module.body is None


def _is_unchecked(binding: Binding, modules: Mapping[str, Module]) -> bool:
    """Whether the binding's last source comes from a module with `check_outputs: false`."""
    name, port = split_source(binding[-1]) if binding else ("", "")
    if (module := modules.get(name)) is None:
        return False
    if module.body:
        return _is_unchecked(module.body.outputs.get(port, ()), module.body.modules)
    return not module.spec.check_outputs


def _binding(sources: list[Source]) -> Binding:
    return tuple(dict.fromkeys(source.name for source in sources))
