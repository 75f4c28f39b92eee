import asyncio

from stagewise.server.grpc import bursts
from stagewise.server.grpc.bursts import Bursts


def test_one_call_at_a_time_never_waits():
    async def main():
        gate, waits = Bursts(), []
        for _ in range(3):
            waits.append(gate.enter(10))
            gate.leave()
        return waits

    assert asyncio.run(main()) == [None] * 3


def test_overlapping_calls_start_together_in_order_and_none_is_left_waiting(monkeypatch):
    monkeypatch.setattr(bursts, "_LONGEST_GAP_S", 60)

    async def main():
        gate, log = Bursts(), []

        async def call(number, size=10):
            log.append(f"in{number}")
            if start := gate.enter(size):
                await start
            log.append(number)

        tasks = []
        for number in range(12):
            tasks.append(asyncio.create_task(call(number)))
            for _ in range(4):
                await asyncio.sleep(0)
        tasks.pop(10).cancel()
        await asyncio.gather(*tasks)
        return log

    log = asyncio.run(main())
    assert [entry for entry in log if isinstance(entry, int)] == [*range(10), 11]
    assert log.index(0) < log.index("in1")
    assert log.index("in8") < log.index(1) < log.index("in9")


def test_a_large_call_ends_the_wait():
    async def main():
        gate = Bursts()
        assert gate.enter(10) is None
        assert gate.enter(1 << 20) is None
        small, large = gate.enter(10), gate.enter(1 << 20)
        await asyncio.sleep(0)
        return small.done(), large.done()

    assert asyncio.run(main()) == (True, True)
