"""What must hold of the state machine between any two events."""

from collections import Counter

from stagewise.scheduler.machine.state import Phase


def check_invariants(machine, lent):
    """`lent` counts the leases that the machine has given out, and not got back."""
    requests, workers = list(machine._flow.requests.values()), machine.workers.values()
    replicas = [replica for worker in workers for replica in worker.replicas]
    tasks = [task for replica in replicas for task in replica.tasks.values()]

    assert sorted(requests, key=lambda r: r.number) == list(machine._shared.running)
    assert not any(request.finished for request in requests)

    held = Counter(lent)
    for request in requests:
        held.update(request.leases)
    held.update(buffer for task in tasks for buffer in task.leases)
    held.update(buffer for replica in replicas for buffer in replica.pins)
    pool = machine.pool
    assert +held == pool.leases, "every lease has exactly one holder"
    assert pool.leased_bytes == sum(pool._sizes[buffer] for buffer in pool.leases)

    stages = [stage for worker in workers for stage in worker.stages]
    waiting = [call for stage in stages for call in (*stage.queue, *stage.held)]
    waiting += [call for worker in workers for queue in worker.pinned.values() for call in queue]
    sent = [call for task in tasks for call in task.calls if not call.is_withdrawn]
    known = [call for request in requests for call in request.calls]
    assert Counter(waiting + sent) == Counter(known), "a call is held, queued or in one task"

    for worker in workers:
        assert set(worker.waiting) == {stage for stage in worker.stages if stage.queue}
        assert set(worker.ready) == {r for r in worker.replicas if r.phase is Phase.READY}
        assert len(worker.replicas) <= worker.size
        if any(not replica.tasks for replica in worker.ready):
            for stage in worker.waiting:
                assert stage.head.batch or stage.large, "a call waits beside an idle replica"
        for stage in worker.stages:
            assert not stage.held or machine._shared.changes, "a call is held for no change"
