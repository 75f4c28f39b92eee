"""The planner, on pipelines that stream or keep state."""

import pytest
from msgspec.structs import replace
from support.plans import layout, module, plan_of, says, stage_names

from stagewise.executor.config.loader import load_graph
from stagewise.executor.planning.helper import PlanningHelper
from stagewise.executor.planning.measure import measure
from stagewise.scheduler.explain import explain, format_plan, to_dot, to_mermaid
from stagewise.scheduler.graph import State, Worker
from stagewise.scheduler.passes.costs import Budget, Cost, Measurements
from stagewise.scheduler.passes.lower import lower
from stagewise.scheduler.passes.merge import merge_stages
from stagewise.scheduler.passes.placement import place
from stagewise.scheduler.passes.storage import separate_storage, share_storage

WARMUP = [{"x": [1.0, 2.0, 3.0]}]
EACH, ITERATE = {"for_each": ("in0",), "streams": ("y",)}, {"iterate": ("in0",)}
CHEAP, HEAVY = Cost(cpu_s=20e-6), Cost(cpu_s=0.01)


def measured(path):
    graph = load_graph(path)
    with PlanningHelper() as helper:
        return measure(graph, lower(graph), helper)


def source(name, *sources, **keys):
    plain = module(name, *sources, streams=("y",), **keys)
    return replace(plain, signature=replace(plain.signature, yields=True))


def test_a_source_and_its_readers_cost_all_their_elements(write):
    state = {"so_far": {"from": "y", "initial": 0}}
    modules = {
        "emit": {"python": "emit", "args": {"count": 3, "seconds": 0.002}},
        "relay": {"python": "relay", "iterate": ["x"]},
        "burn": {"python": "burn", "args": {"seconds": 0.005}, "for_each": ["x"]},
        "sum": {"python": "accumulate", "for_each": ["x"], "state": state},
        "tell": {"python": "tell", "outputs": {"y": {"dtype": "json"}}},
        "add": {"python": "add_numbers", "iterate": ["x"]},
    }
    result = measured(write(modules, warmup=WARMUP))
    assert (list(result.costs), result.notes) == (list(modules), ())
    assert result.costs["emit"].cpu_s >= 0.006 and result.costs["burn"].cpu_s >= 0.015
    assert result.costs["relay"].read_bytes == 3 * 12


def test_an_endless_stream_is_closed_and_nothing_with_side_effects_is_called(write, tmp_path):
    log, never = tmp_path / "log", {"log": str(tmp_path / "never")}
    modules = {
        "emit": {"python": "emit", "args": {"log": str(log)}},
        "same": {"python": "same", "for_each": ["x"]},
        "track": {"python": "Hoard", "args": never, "for_each": ["x"], "stateful": "session"},
        "camera": {"python": "emit", "args": never, "inputs": {"x": "inputs.x"}},
    }
    modules["camera"]["side_effects"] = True
    result = measured(write(modules, warmup=WARMUP))
    assert (list(result.costs), result.notes) == (["emit", "same"], ())
    assert all(cost.is_guess for cost in result.costs.values())
    assert log.read_text().startswith("close") and not (tmp_path / "never").exists()


@pytest.mark.parametrize("reader", [EACH, ITERATE])
@pytest.mark.parametrize("costs", [{}, {"a": CHEAP, "b": HEAVY}, {"a": HEAVY, "b": HEAVY}])
def test_a_source_and_its_slow_reader_never_take_turns(reader, costs):
    plan = plan_of(source("a", "x"), module("b", "a", **reader))
    plan = place(plan, Measurements(costs), Budget(2, 8 << 30))
    assert layout(plan).keys() == {"a", "b"}
    assert says(plan, "'a' is kept apart", "source and its readers")


def test_nor_do_they_among_so_many_modules_that_neighbours_share():
    rest = [module(f"m{n + 1}", f"m{n}", **EACH) for n in range(40)]
    plan = place(plan_of(source("m0", "x"), *rest), Measurements(), Budget(2, 8 << 30))
    assert "m0" in layout(plan) and "m1+m2+m3" in layout(plan)


def test_with_one_core_they_share_a_worker():
    plan = plan_of(source("a", "x"), module("b", "a", **EACH))
    costs = Measurements({"a": HEAVY, "b": HEAVY})
    assert layout(place(plan, costs, Budget(1, 8 << 30))) == {"a+b": 1}


def test_no_task_is_made_to_wait_for_the_end_of_a_stream():
    plan = plan_of(
        source("a", "x", worker="w"),
        module("first", "a", worker="w", **ITERATE),
        module("early", "first", worker="w"),
        module("late", "early", "a", worker="w"),
        module("last", "late", worker="w"),
        outputs=["early", "last"],
        workers={"w": Worker()},
    )
    assert stage_names(merge_stages(plan)) == ["a", "first", "early", "late+last"]


def test_what_is_alive_together_shares_no_storage():
    state = {"state": {"in1": State("y")}, "keeps_state": True}
    streams = [source("a", "x"), *(module(n, s, **EACH) for s, n in ("ab", "bc", "cd"))]
    rest = [module("e", "d", (), **state), *(module(n, s) for s, n in ("ef", "fg", "gh"))]
    storage = share_storage(separate_storage(plan_of(*streams, *rest))).storage
    assert len({storage[f"{name}.y"] for name in "abcd"}) == 4
    assert list(storage.values()).count(storage["e.y"]) == 1


def test_every_form_of_the_plan_shows_streams_and_state():
    keeper = module("b", "a", (), state={"in1": State("y")}, concurrency=3, **ITERATE)
    plan = place(plan_of(source("a", "x"), keeper), Measurements(), Budget(2, 8 << 30))
    first, second = explain(plan)["stages"]
    assert (first["streams"], second["state"]) == (["y"], {"in1": "y"}) and "state" not in first
    assert "b (iterate: in0; state: in1; concurrency: 3)  in b" in format_plan(plan)
    assert 'n3 ==>|"a.y"| n4' in to_mermaid(plan) and 'n4 -->|"b.y"| n4' in to_mermaid(plan)
    assert 'n3 -> n4 [label="a.y", style=bold];' in to_dot(plan)
