"""Neighbours that hold tensors on one device get one worker and one task."""

from support.plans import chain, layout, module, plan_of, says, stage_names

from stagewise.scheduler.graph import ANY_DEVICE, Batch, Worker
from stagewise.scheduler.passes.devices import note_host_copies, place_device_neighbours
from stagewise.scheduler.passes.merge import merge_stages
from stagewise.scheduler.passes.workers import place_apart

GPU = 2, 0


def planned(*modules, **keys):
    plan = place_apart(place_device_neighbours(plan_of(*modules, **keys)), 2)
    return note_host_copies(merge_stages(plan))


def test_only_neighbours_on_one_device_are_joined():
    other = module("d", "c", tensor_device=(2, 1))
    plan = planned(*chain("abc", tensor_device=GPU), other, module("e", "d"))
    assert layout(plan) == {"a+b+c": 1, "d": 1, "e": 1}
    assert stage_names(plan) == ["a+b+c", "d", "e"]
    assert says(plan, "'b' is in worker 'a'") and not says(plan, "through the host")


def test_a_module_that_takes_any_device_follows_its_neighbour():
    before, after = (
        chain("ab", tensor_device=ANY_DEVICE),
        module("d", "c", tensor_device=ANY_DEVICE),
    )
    model = module("c", "b", tensor_device=GPU, worker="gpu")
    plan = planned(*before, model, after, workers={"gpu": Worker(replicas=2, device="cuda:0")})
    assert layout(plan) == {"a+b+c+d": 2} and stage_names(plan) == ["a+b+c+d"]


def test_branches_on_one_device_are_one_task_even_with_several_replicas():
    def stages(device, second_reads):
        keys = {"tensor_device": device, "worker": "w"}
        modules = module("a", "x", **keys), module("b", second_reads, **keys)
        last = module("c", "a", **keys) if second_reads == "a" else module("c", "a", "b", **keys)
        return stage_names(planned(*modules, last, outputs="bc", workers={"w": Worker(replicas=2)}))

    for source in "ax":
        assert stages(GPU, source) == ["a+b+c"] and stages(None, source) == ["a", "b", "c"]


def test_the_plan_says_why_a_tensor_goes_through_the_host():
    first = module("a", "x", tensor_device=GPU, worker="w")
    batched = module("b", "a", tensor_device=GPU, worker="w", batch=Batch(4))
    last = module("c", "b", tensor_device=ANY_DEVICE)
    plan = planned(first, batched, last, workers={"w": Worker()})
    assert layout(plan) == {"a+b": 1, "c": 1}
    assert says(plan, "'a.y' reaches 'b' through the host", "`batch`")
    assert says(plan, "'b.y' reaches 'c' through the host", "different workers")
