"""Holds one replica's modules, and runs its tasks. The same in every driver."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from time import monotonic
from typing import Any

from ...scheduler import plan
from ...scheduler.errors import InputError
from ...scheduler.graph import Device
from ...scheduler.machine.messages import (
    ApplyParams,
    ParamsApplied,
    Progress,
    Ready,
    Report,
    Resumed,
    Row,
    RunTask,
    StartFailed,
    Step,
    Yielded,
)
from ...scheduler.signature import JSON
from ...scheduler.values import TensorList, Value
from ..backends.base import Instance, Resources, SessionState
from ..backends.current import current_call
from ..backends.devices import fatal_cuda_error
from ..backends.registry import find_backend
from ..system.logs import current_module
from ..tensors.arrays import Array, Data, conform, decode_json_inputs, is_numeric_array
from ..tensors.json_values import is_null
from ..tensors.packing import pack_small, unpack
from .context import TaskContext
from .device_tensors import DeviceCells
from .failures import describe_failure
from .guard import Copies, check_unchanged, copy_inputs
from .joining import JoinedCalls, Joiner, NotSeparable
from .program import Instruction, Program, Result, compile_stage
from .resumable import ResumableCall
from .setup import Setup
from .transfer import Transfer

# The orders that a replica obeys one after another.
Job = RunTask | ApplyParams

# What a class's `set_params` raises when it is given the wrong thing.
_REFUSALS = (InputError, LookupError, TypeError, ValueError)


class Runner:
    """The loaded modules of one replica."""

    def __init__(self, setup: Setup, context: TaskContext) -> None:
        self._setup = setup
        self._context = context
        self._instances: dict[int, list[Instance]] = {}
        self._devices: dict[int, list[Device | None]] = {}
        self._by_module: dict[str, tuple[plan.Step, Instance]] = {}
        self._joiners = {
            number: Joiner(stage.head) for number, stage in setup.stages.items() if stage.head.batch
        }
        self._program = lru_cache(maxsize=max(256, 4 * len(setup.stages)))(self._compile)
        # Buffers that were reported as pinned, and that no module looks at any longer.
        self.unpinned: deque[int] = deque()
        self._open_calls: dict[int, ResumableCall] = {}
        # By session and stage.
        self._sessions: dict[tuple[int, int], SessionState] = {}

    def load(self) -> Ready | StartFailed:
        worker, name = self._setup.worker, ""
        try:
            for number, stage in self._setup.stages.items():
                for step in stage.steps:
                    name, module = step.parts[0], step.module
                    device = module.device or worker.device
                    resources = Resources(worker.threads or 1, device, module.calls_at_once)
                    current_module.set(name)
                    backend = find_backend(module.spec.kind)
                    instance = backend.load(module.spec, module.signature, resources)
                    self._instances.setdefault(number, []).append(instance)
                    tensor_device = backend.tensor_device(module.spec, resources)
                    self._devices.setdefault(number, []).append(tensor_device)
                    self._by_module |= dict.fromkeys(step.parts, (step, instance))
            for name, updates in self._setup.params.items():
                for update in updates:
                    self._set_params(name, update.values)
        except BaseException as error:
            return StartFailed(describe_failure(name, error, " while it loaded"))
        return Ready()

    def obey(self, order: Job) -> Report | ParamsApplied:
        return self.run(order) if isinstance(order, RunTask) else self.apply(order)

    def apply(self, order: ApplyParams) -> ParamsApplied:
        try:
            self._set_params(order.module, order.params)
        except Exception as error:
            failure = describe_failure(order.module, error, " in set_params")
            if isinstance(error, _REFUSALS):
                failure.kind = InputError.__name__
            return ParamsApplied(failure, changed=not isinstance(error, InputError))
        return ParamsApplied()

    def run(self, task: RunTask) -> Report:
        report = Report(task.task, monotonic())
        transfer = Transfer(self._context, task, report)
        head = self._setup.stages[task.stage].head
        transfer.may_be_interrupted = head.calls_at_once > 1 and not head.side_effects
        if task.session:
            key, name, transfer.ends_session = task.session
            transfer.session = self._sessions.setdefault((key, task.stage), SessionState(name, {}))
        token = current_call.set(transfer)
        if not task.closes:
            self._execute(task, transfer, report)
        elif task.step:
            self._close_call(task.step.call)
        elif task.session:
            self._close_session(task.session[0], task.stage)
        current_call.reset(token)
        if transfer.views:
            transfer.close(self.unpinned.append)
        report.ended_at = monotonic()
        return report

    def close(self) -> None:
        for number in list(self._open_calls):
            self._close_call(number)
        for key in list(self._sessions):
            self._close_session(*key)
        for number, instances in reversed(self._instances.items()):
            for step, instance in zip(self._setup.stages[number].steps, instances, strict=False):
                _close(step.parts[0], instance.close)

    def _close_call(self, number: int) -> None:
        if call := self._open_calls.pop(number, None):
            _close(call.module, call.close)

    def _close_session(self, key: int, stage: int) -> None:
        (instance,), module = self._instances[stage], self._setup.stages[stage].head.name
        values = self._sessions.pop((key, stage)).state.values()
        for value in {id(value): value for value in values}.values():
            if callable(getattr(value, "close", None)):
                _close(module, partial(instance.close_state, value))

    def _compile(self, stage: int, keep: tuple[int, ...]) -> Program:
        instances, devices = self._instances[stage], self._devices[stage]
        return compile_stage(self._setup.stages[stage], instances, devices, keep)

    def _set_params(self, module: str, params: dict[str, Value]) -> None:
        step, instance = self._by_module[module]
        current_module.set(module)
        prefix = f"{module}." if len(step.parts) > 1 else ""
        arrays: dict[str, Any] = {prefix + name: unpack(value) for name, value in params.items()}
        instance.set_params(arrays)

    def _execute(self, task: RunTask, transfer: Transfer, report: Report) -> None:
        program, context = self._program(task.stage, task.keep), self._context
        instruction = program.instructions[0]
        try:
            if task.step:
                self._step(task, task.step, program, transfer, report)
                return
            joined = None
            if joiner := self._joiners.get(task.stage):
                cells, joined = _join_inputs(task, instruction, joiner, transfer, report)
            else:
                cells = transfer.unpack(task.calls[0])
            cells += program.blank_writes
            on_device = DeviceCells(report) if program.uses_a_device else None
            for instruction in program.instructions:
                if context.is_revoked(task.task):
                    return
                if program.has_several_steps:
                    context.before_step(instruction.position)
                transfer.outputs, transfer.leaving = instruction.ports, instruction.leaving
                inputs = _inputs_of(instruction, cells)
                if on_device:
                    copies = _prepare_on_device(instruction, inputs, on_device, transfer)
                else:
                    copies = _prepare(instruction, inputs)
                current_module.set(instruction.step.parts[0])
                began = monotonic()
                try:
                    results = instruction.instance.run(inputs, transfer)
                    wanted = instruction.results
                    if on_device:
                        wanted, results = on_device.take_results(wanted, instruction, results)
                finally:
                    report.compute_s += monotonic() - began
                    context.after_step()
                if copies:
                    check_unchanged(copies)
                del inputs, copies
                _take_results(wanted, instruction, results, cells)
            if joined:
                joined.observe({result.port: cells[result.cell] for _, result in program.kept})
            if joined and joined.count > 1:
                report.results = _separate_outputs(program, cells, joined, transfer)
            else:
                report.results = [transfer.pack_row(program.kept, cells)]
        except context.fatal:
            raise
        except NotSeparable as error:
            report.failure = describe_failure(instruction.step.parts[0], InputError(str(error)))
        except BaseException as error:
            report.failure = describe_failure(instruction.step.parts[0], error)
            if status := fatal_cuda_error():
                report.failure.text += f"\nafter CUDA error {status}, the process must be restarted"
                if SystemExit in context.fatal:
                    raise SystemExit(report.failure.text) from None

    def _step(
        self, task: RunTask, step: Step, program: Program, transfer: Transfer, report: Report
    ) -> None:
        """Advances an open call by its next elements, to its next wait for input, or to its end."""
        (instruction,), row = program.instructions, transfer.unpack(task.calls[0])
        module = instruction.step.module
        if self._context.is_revoked(task.task):
            return
        current_module.set(module.name)
        if step.opens:
            inputs = _inputs_of(instruction, row)
            iterated = [instruction.reads[at][0] for at in step.iterated]
            copies = _prepare(instruction, inputs)
            transfer.resumes_from = step.resumes_from
            announce = partial(self._context.announce, Resumed(step.call))
            self._open_calls[step.call] = ResumableCall(
                instruction, inputs, copies, iterated, transfer, announce
            )
            del inputs, copies
        # Steps are sent ahead, so some may follow the call's end.
        if (call := self._open_calls.get(step.call)) is None:
            return
        at, feeds = len(row) - sum(step.counts), []
        for port, count, ends in zip(call.iterated, step.counts, step.ends, strict=True):
            feeds.append(
                ([_element(instruction, port, data) for data in row[at : at + count]], ends)
            )
            at += count
        del row
        is_open = False
        try:
            for left in reversed(range(step.most)):
                values, progress = self._advance(call, feeds, program, transfer, report)
                # A task has one buffer for each output, so a large element is its last.
                is_last = not left or progress.has_ended or report.sizes
                is_late = report.compute_s > self._context.longest_step_s
                if is_last or is_late or self._context.is_revoked(task.task):
                    break
                self._context.announce(Yielded(task.task, values, progress))
            report.results, report.progress = [values], progress
            is_open = not progress.has_ended
        finally:
            if not is_open:
                self._close_call(step.call)

    def _advance(
        self,
        call: ResumableCall,
        feeds: list[tuple[list[Any], bool]],
        program: Program,
        transfer: Transfer,
        report: Report,
    ) -> tuple[Row, Progress]:
        (instruction,), began = program.instructions, monotonic()
        try:
            results, progress = call.advance(transfer, feeds)
        finally:
            report.compute_s += monotonic() - began
            self._context.after_step()
        cells: list[Data | None] = [None] * (len(instruction.reads) + len(program.blank_writes))
        if results is not None:
            is_last = progress.has_ended
            due = tuple(r for r in instruction.results if (r.port in call.streams) != is_last)
            if instruction.device:
                due, results = DeviceCells(report).take_results(due, instruction, results)
            _take_results(due, instruction, results, cells)
            if not is_last:
                progress.digest = call.note_element([(r, cells[r.cell]) for r in due])
        return transfer.pack_row(program.kept, cells), progress


def _close(module: str, close: Callable[[], object]) -> None:
    current_module.set(module)
    try:
        close()
    except Exception as error:
        print(describe_failure(module, error, " in close").text, file=sys.stderr)


def _prepare(instruction: Instruction, inputs: dict[str, Data]) -> Copies:
    copies = copy_inputs(inputs, instruction.guarded) if instruction.guarded else []
    if instruction.decoded:
        decode_json_inputs(inputs, instruction.decoded)
    return copies


def _prepare_on_device(
    instruction: Instruction, inputs: dict[str, Any], on_device: DeviceCells, call: Transfer
) -> Copies:
    call.device, call.device_outputs = instruction.device, instruction.device_outputs
    tensors = on_device.inputs_of(instruction)
    for port in tensors:
        inputs.pop(port, None)
    copies = _prepare(instruction, inputs)
    inputs |= tensors
    return copies


def _element(instruction: Instruction, port: str, data: Data | None) -> object:
    if data is None:
        return None
    inputs = {port: data}
    copy_inputs(inputs, [port])
    decode_json_inputs(inputs, [entry for entry in instruction.decoded if entry[0] == port])
    return inputs[port]


def _join_inputs(
    task: RunTask, only: Instruction, joiner: Joiner, transfer: Transfer, report: Report
) -> tuple[list[Data | None], JoinedCalls]:
    rows: list[list[Any]] = [transfer.unpack(row) for row in task.calls]
    calls = [{port: row[at] for port, at in only.reads if row[at] is not None} for row in rows]
    report.unjoined = joiner.misfits(calls)
    for at in reversed(report.unjoined):
        del calls[at]
    joined = joiner.join(calls)
    return [joined.inputs.get(port) for port, _ in only.reads], joined


def _inputs_of(instruction: Instruction, cells: list[Data | None]) -> dict[str, Data]:
    inputs: dict[str, Data] = {}
    for port, cell in instruction.reads:
        if (data := cells[cell]) is None:
            continue
        if cell not in instruction.frees:
            # Its own views, so that reshaping one in place does not show in a later step.
            data = [item.view() for item in data] if isinstance(data, list) else data.view()
        inputs[port] = data
    return inputs


def _take_results(
    wanted: Iterable[Result],
    instruction: Instruction,
    results: Mapping[str, Any],
    cells: list[Data | None],
) -> None:
    for result in wanted:
        data = results.get(result.port)
        if data is None or (result.type.dtype == JSON and is_null(data)):
            if not result.type.optional:
                raise InputError(f"it gave no value for {result.label}")
            continue
        if not result.is_trusted and not (result.takes_any and is_numeric_array(data)):
            data = conform(data, result.type, result.label)
        if result.feeds_a_step:
            data = _freeze(data, instruction.instance.gives_up_outputs)
        cells[result.cell] = data
    for cell in instruction.frees:
        cells[cell] = None


def _freeze(data: Data, is_ours: bool) -> Data:
    """The next step may keep this, so it must not change when its maker runs again."""
    if isinstance(data, list):
        return [_freeze_array(item, is_ours) for item in data]
    return _freeze_array(data, is_ours)


def _freeze_array(array: Array, is_ours: bool) -> Array:
    if not is_ours or not array.flags.c_contiguous:
        array = array.copy()
    array.flags.writeable = False
    return array


def _separate_outputs(
    program: Program, cells: list[Data | None], joined: JoinedCalls, transfer: Transfer
) -> list[Row]:
    rows: list[Row] = [[] for _ in range(joined.count)]
    for output, result in program.kept:
        parts: Sequence[Value | None] = [None] * joined.count
        if (data := cells[result.cell]) is not None:
            arrays = joined.separate(result.port, data)
            if pack_small(data):
                parts = list(map(pack_small, arrays))
            else:
                packed = transfer.pack(output, arrays, result.type.dtype)
                assert isinstance(packed, TensorList)
                parts = packed.items
        for row, part in zip(rows, parts, strict=True):
            row.append(part)
    return rows
