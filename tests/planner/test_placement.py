import pytest
from support.plans import chain, layout, module, plan_of, says

from stagewise.scheduler.graph import Condition, Worker
from stagewise.scheduler.passes.costs import Budget, Cost, Measurements
from stagewise.scheduler.passes.placement import place
from stagewise.scheduler.passes.workers import place_apart, share_threads

GB = 1 << 30
CHEAP = Cost(cpu_s=20e-6)
HEAVY = Cost(cpu_s=0.01)
SLEEPY = Cost(cpu_s=50e-6, wait_s=0.02)


def placed(plan, cores=2, memory=8 * GB, request_bytes=0, **costs):
    measured = Measurements(costs, request_bytes)
    return share_threads(place(plan, measured, Budget(cores, memory)), cores, measured)


def threads_of(plan, name):
    (worker,) = (stage.worker for stage in plan.root.walk() if name in stage.modules)
    return plan.workers[worker].threads


def test_unmeasured_code_runs_apart():
    plan = placed(plan_of(*chain("abcd")))
    assert layout(plan) == {"a": 1, "b": 1, "c": 1, "d": 1}
    assert says(plan, "'c' is kept apart", "not known")


def test_unmeasured_models_stay_in_chains_and_their_branches_run_at_once():
    edges = {"a": "x", "b": "a", "c": "a", "d": "bc"}
    plan = placed(plan_of(*(module(n, *sources, kind="onnx") for n, sources in edges.items())))
    assert layout(plan) == {"a+b": 1, "c+d": 1}


def test_one_unmeasured_model_does_not_break_its_chain():
    assert layout(placed(plan_of(*chain("abc", kind="onnx")), a=CHEAP, c=HEAVY)) == {"a+b+c": 1}


@pytest.mark.parametrize("cores", [1, 2, 3, 16])
def test_with_memory_to_spare_no_cost_parts_modules_that_compute(cores):
    for step in range(200):
        costs = dict.fromkeys("abcd", Cost(cpu_s=10e-6 * 1.04**step))
        assert list(layout(placed(plan_of(*chain("abcd")), cores, **costs))) == ["a+b+c+d"]


def test_a_heavy_model_among_light_code_runs_as_whole_replicas():
    plan = placed(plan_of(*chain("abc")), a=CHEAP, b=HEAVY, c=CHEAP)
    assert layout(plan) == {"a+b+c": 2}
    assert threads_of(plan, "b") == 1
    assert says(plan, "2 replicas", "2 cores")


@pytest.mark.parametrize("cores", [2, 64])
@pytest.mark.parametrize(("cpu_s", "request_bytes"), [(20e-6, 128), (700e-6, 8 << 20)])
def test_work_that_the_server_cannot_outrun_gets_one_replica(cores, cpu_s, request_bytes):
    costs = dict.fromkeys("abc", Cost(cpu_s=cpu_s))
    plan = placed(plan_of(*chain("abc")), cores, request_bytes=request_bytes, **costs)
    assert layout(plan) == {"a+b+c": 1}
    assert says(plan, "1 replica", "the server's own process")


@pytest.mark.parametrize(("shape", "threads"), [((1, 16), 1), (("n", 16), 2)])
def test_models_that_are_always_trivial_leave_the_server_a_core(shape, threads):
    plan = placed(plan_of(*chain("ab", kind="onnx", shape=shape)), a=CHEAP, b=CHEAP)
    assert threads_of(plan, "a") == threads


def test_cores_that_replicas_cannot_use_become_threads():
    plan = placed(plan_of(*chain("a")), cores=64, a=Cost(cpu_s=0.0016))
    assert layout(plan) == {"a": 8}
    assert threads_of(plan, "a") == 8


def test_a_module_that_waits_gets_a_process_but_no_core():
    plan = placed(plan_of(*chain("abc")), cores=4, a=SLEEPY, b=SLEEPY, c=HEAVY)
    assert layout(plan) == {"a": 1, "b": 1, "c": 1}
    assert [threads_of(plan, name) for name in "abc"] == [1, 1, 4]
    assert says(plan, "'a'", "waits for 20 ms")


def test_a_wait_that_is_a_sliver_of_the_work_changes_nothing():
    plan = placed(plan_of(*chain("ab")), a=SLEEPY, b=Cost(cpu_s=2.0))
    assert layout(plan) == {"a+b": 2}


def test_replicas_fit_in_memory():
    large = Cost(cpu_s=0.1, memory_bytes=GB)
    plan = placed(plan_of(*chain("a")), cores=16, memory=4 * GB, a=large)
    assert layout(plan) == {"a": 3}
    assert threads_of(plan, "a") == 5
    assert says(plan, "no more fit in memory")


def test_stages_get_workers_when_whole_replicas_do_not_fit():
    large, slow = Cost(cpu_s=0.01, memory_bytes=3 * GB), Cost(cpu_s=0.07)
    plan = placed(plan_of(*chain("abc")), cores=8, memory=4 * GB, a=large, b=slow, c=CHEAP)
    assert layout(plan) == {"a": 1, "b+c": 7}
    assert says(plan, "a worker each", "memory")


@pytest.mark.parametrize(
    ("keys", "replicas", "word"),
    [
        ({"stateful": True, "side_effects": True}, 1, "stateful"),
        ({"side_effects": True}, 1, "side effects"),
        ({"timeout_s": 1.0}, 2, "timeout_ms"),
    ],
)
def test_a_module_that_must_be_alone_is(keys, replicas, word):
    plan = plan_of(module("a", "x"), module("b", "a", **keys), module("c", "b"))
    measured = {} if keys.get("side_effects") else {"b": HEAVY}
    plan = placed(plan, a=CHEAP, c=CHEAP, **measured)
    assert layout(plan) == {"a+c": 1, "b": replicas}
    assert says(plan, "'b' is kept apart", word)


def test_a_huge_pipeline_shares_processes_but_never_with_state():
    names = [f"m{number}" for number in range(100)]
    keeper = module("keeper", "m99", stateful=True, side_effects=True)
    workers = layout(place_apart(plan_of(*chain(names), keeper), 2))
    assert len(workers) <= 17
    assert "keeper" in workers


def between_cheap_modules(worker, **keys):
    modules = [*chain("ab"), module("c", "b", worker="theirs", **keys), module("d", "c")]
    return plan_of(*modules, workers={"theirs": worker})


def test_cheap_modules_join_a_neighbour_whose_worker_stays_as_written():
    worker = Worker(replicas=3, threads=2)
    plan = placed(between_cheap_modules(worker), a=CHEAP, b=CHEAP, c=HEAVY, d=CHEAP)
    assert layout(plan) == {"a+b+c+d": 3}
    assert plan.workers == {"theirs": worker}
    assert says(plan, "'a' runs beside 'b'", "a hop")


@pytest.mark.parametrize(
    ("worker", "keys"),
    [
        (Worker(device="cuda:0"), {}),
        (Worker(env={"LANG": "C"}), {}),
        (Worker(resources={"GPU": 1}), {}),
        (Worker(), {"stateful": True, "side_effects": True}),
        (Worker(), {"timeout_s": 1.0}),
        (Worker(), {"when": Condition(("inputs.x",))}),
    ],
)
def test_nothing_moves_in_where_it_could_do_or_suffer_harm(worker, keys):
    plan = placed(between_cheap_modules(worker, **keys), a=CHEAP, b=CHEAP, d=CHEAP)
    assert layout(plan) == {"a+b+d": 1, "c": 1}


@pytest.mark.parametrize(
    ("cost", "moves"),
    [
        (Cost(cpu_s=500e-6), False),
        (Cost(cpu_s=500e-6, read_bytes=16 << 20), True),
        (Cost(cpu_s=20e-6, is_guess=True), False),
    ],
)
def test_cheap_means_known_to_cost_less_than_its_own_hop(cost, moves):
    plan = plan_of(module("a", "x", worker="w"), module("b", "a"), workers={"w": Worker()})
    assert ("a+b" in layout(placed(plan, b=cost))) == moves


def test_a_slow_worker_of_the_users_leaves_the_rest_with_few_replicas():
    plan = plan_of(module("a", "x", worker="w"), module("b", "a"), workers={"w": Worker()})
    plan = placed(plan, cores=16, a=Cost(cpu_s=0.1), b=HEAVY)
    assert layout(plan) == {"a": 1, "b": 1}
    assert says(plan, "held up by worker 'w'")


def test_the_planners_worker_takes_no_name_of_the_users():
    plan = plan_of(module("a", "x", worker="main"), module("b", "a"), workers={"main": Worker()})
    assert layout(placed(plan, b=HEAVY)) == {"a": 1, "b": 2}
