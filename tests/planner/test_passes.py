import random

import pytest
from support.plans import chain, module, plan_of, says, stage_names

from stagewise.scheduler.explain import explain, to_dot, to_mermaid
from stagewise.scheduler.graph import Batch, Condition, Module, ModuleSpec, Worker
from stagewise.scheduler.passes.fusion import fuse_models
from stagewise.scheduler.passes.merge import merge_stages
from stagewise.scheduler.passes.storage import separate_storage, share_storage
from stagewise.scheduler.passes.workers import assign, place_apart
from stagewise.scheduler.signature import Signature, TensorType

DIAMOND = {"a": "x", "b": "a", "c": "a", "d": "bc"}
TWO_ROOTS = {"a": "x", "b": "x", "c": "ab"}


def modules_of(edges, **keys):
    return [module(name, *sources, **keys) for name, sources in edges.items()]


def merged(*modules, replicas=1, outputs=None):
    """With every module that has no worker in one."""
    homes = {module.name: "w" for module in modules if module.worker is None}
    workers = {"w": Worker(replicas), "other": Worker()}
    return merge_stages(assign(plan_of(*modules, outputs=outputs), homes, workers))


def test_a_chain_in_one_worker_is_one_task():
    assert stage_names(merged(*chain("abc"), replicas=4)) == ["a+b+c"]


def test_a_task_ends_at_another_worker():
    modules = module("a", "x"), module("b", "a", worker="other"), module("c", "a", "b")
    assert stage_names(merged(*modules)) == ["a", "b", "c"]


@pytest.mark.parametrize(("edges", "whole"), [(DIAMOND, "a+b+c+d"), (TWO_ROOTS, "a+b+c")])
def test_branches_are_joined_only_where_they_could_not_run_at_once(edges, whole):
    assert stage_names(merged(*modules_of(edges))) == [whole]
    assert stage_names(merged(*modules_of(edges), replicas=2)) == list(edges)


def test_a_branch_that_may_be_skipped_takes_no_sibling_with_it():
    modules = module("a", "x"), module("b", "maybe"), module("c", "a", "b")
    assert stage_names(merged(*modules, outputs="ac")) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "keys",
    [{"batch": Batch(4)}, {"for_each": ("in0",)}, {"timeout_s": 1.0}, {"side_effects": True}],
)
def test_a_module_with_rules_of_its_own_is_a_task_of_its_own(keys):
    modules = module("a", "x"), module("b", "a", **keys), module("c", "b")
    assert stage_names(merged(*modules)) == ["a", "b", "c"]


def test_a_condition_may_only_head_a_task():
    modules = module("a", "x"), module("b", "a", when=Condition(("a.y",))), module("c", "b")
    assert stage_names(merged(*modules)) == ["a", "b+c"]


def groups_of(plan):
    plan = share_storage(separate_storage(place_apart(plan, 2)))
    return [group["tensors"] for group in explain(plan)["storage_groups"]]


def test_a_chain_alternates_between_two_groups():
    groups = groups_of(plan_of(*chain("abcdefgh")))
    inner = [["a.y", "c.y", "e.y", "g.y"], ["b.y", "d.y", "f.y"]]
    assert groups == [["inputs.x"], ["inputs.maybe"], *inner, ["h.y"]]


@pytest.mark.parametrize("seed", range(30))
def test_tensors_share_a_group_only_if_one_is_dead_before_the_other_is_made(seed):
    rng, edges, before = random.Random(seed), {}, {"x": set()}
    for name in "abcdefghijkl":
        edges[name] = rng.sample(list(before)[-3:], min(len(before), rng.randint(1, 2)))
        before[name] = set(edges[name]).union(*(before[source] for source in edges[name]))
    outputs = {"l", rng.choice(list(edges))}
    live = outputs.union(*(before[name] for name in outputs)) - {"x"}
    for group in groups_of(plan_of(*modules_of(edges), outputs=outputs)):
        makers = [tensor[0] for tensor in group if not tensor.startswith("inputs.")]
        for place, later in enumerate(makers):
            for earlier in makers[:place]:
                assert earlier not in outputs
                assert {name for name in live if earlier in edges[name]} <= before[later]


def fused(plan, refuse=lambda names: None):
    def fuser(modules, outputs):
        names = [module.name for module in modules]
        assert not any(module.when for module in modules)
        reads = [s for module in modules for s in module.reads if s[:-2] not in names]
        signature = Signature(dict.fromkeys(reads, TensorType()), dict.fromkeys(outputs))
        spec = ModuleSpec("+".join(names), "_fused", None, ".")
        return refuse(names) or Module(spec, signature, {source: (source,) for source in reads})

    return fuse_models(plan, fuser)


def test_the_fuser_is_told_the_device_and_the_plan_leaves_it_to_the_worker():
    devices = []

    def fuser(modules, outputs):
        devices.append(modules[0].device)
        return modules[0]

    modules = chain("ab", kind="onnx", worker="gpu")
    plan = merge_stages(plan_of(*modules, workers={"gpu": Worker(device="cuda:1")}))
    (stage,) = fuse_models(plan, fuser).root.stages
    assert devices == ["cuda:1"] and stage.head.device is None


def steps_of(plan):
    return ["".join(step.parts) for stage in plan.root.walk() for step in stage.steps]


def test_runs_of_models_are_fused_and_keep_what_others_read():
    modules = [*chain("abc", kind="onnx"), module("p", "c", "a"), module("d", "p", kind="onnx")]
    plan = fused(merged(*modules))
    assert steps_of(plan) == ["abc", "p", "d"]
    assert list(plan.root.stages[0].steps[0].outputs) == ["a.y", "c.y"]
    assert explain(plan)["stages"][0]["sessions"] == 2


def test_a_fused_step_keeps_the_condition_of_its_first_module():
    when = Condition(("inputs.x",))
    modules = module("a", "x", kind="onnx", when=when), module("b", "a", kind="onnx")
    plan = fused(merged(*modules))
    assert steps_of(plan) == ["ab"]
    assert plan.root.stages[0].head.when == when


def test_one_obstacle_leaves_the_rest_fused():
    plan = fused(merged(*chain("abcde", kind="onnx")), lambda names: "c" in names and "c is odd")
    assert steps_of(plan) == ["ab", "c", "de"]
    assert says(plan, "'b' and 'c' are not fused: c is odd")


def test_a_run_that_is_only_too_long_is_halved():
    plan = fused(merged(*chain("abcd", kind="onnx")), lambda names: len(names) > 2 and "too big")
    assert steps_of(plan) == ["ab", "cd"]
    assert says(plan, "too big")


def test_fusion_makes_no_request_run_more_than_it_needs():
    modules = [module("p", "x"), module("q", "p"), module("a", "p", kind="onnx")]
    modules.append(module("b", "a", "q", kind="onnx"))
    assert steps_of(fused(merged(*modules))) == ["p", "q", "ab"]
    plan = fused(merged(*modules, outputs="ab"))
    assert steps_of(plan) == ["p", "q", "a", "b"]
    assert says(plan, "a request for 'a.y' alone")


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"worker": "other"}, "different workers"), ({"batch": Batch(4)}, "`batch`")],
)
def test_the_plan_says_why_models_in_two_stages_are_not_fused(keys, words):
    plan = fused(merged(module("a", "x", kind="onnx"), module("b", "a", kind="onnx", **keys)))
    assert says(plan, "'a' and 'b' are not fused", words)


def test_names_stay_text_in_drawings():
    name = 'a"]; <b>&\\\n'
    plan = place_apart(plan_of(module(name, "x")), 2)
    assert '["a#34;#93;#59; #60;b#62;#38;#92;#92;n"]' in to_mermaid(plan)
    assert "<b>" not in to_mermaid(plan)
    assert r'[label="a\"]; <b>&amp;\\\\n"];' in to_dot(plan)
