"""A pipeline is called from threads that come late, that cannot start, or that are its own."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.behaviour import module
from support.waiting import is_alive, wait_until

import stagewise
from stagewise.executor.engine.inbox import background_loop, call, post

MB = 1 << 20
AFTER_MAIN = """
import sys, threading, numpy, stagewise
pipeline = stagewise.Pipeline(sys.argv[1])
def late():
    threading.main_thread().join()
    print(pipeline.infer({"x": numpy.ones(20 << 20, "uint8")})["y"].sum())
threading.Thread(target=late).start()
"""


def test_a_large_input_is_copied_after_the_main_thread_has_ended(bench):
    command = [sys.executable, "-c", AFTER_MAIN, bench.write({"m": module("identity")})]
    assert subprocess.check_output(command, text=True).split() == [str(20 * MB)]


def test_a_copy_whose_thread_could_not_start_never_runs_later(bench):
    pipeline = bench.start({"m": module("gated", args=bench.args)})
    usual = threading.stack_size(1 << 46)
    try:
        with pytest.raises(stagewise.UnavailableError, match="new thread"):
            pipeline.infer({"x": np.full(20 * MB, 1, np.int8)})
    finally:
        threading.stack_size(usual)
    sent = {-2: 15 * MB, 3: 20 * MB}
    tickets = {n: pipeline.run({"x": np.full(size, n, np.int8)}) for n, size in sent.items()}
    bench.open_gate()
    for number, ticket in tickets.items():
        assert (pipeline.get_output(ticket)["y"] == number).all()


def test_a_finalizer_on_the_loops_thread_can_stop_a_pipeline_but_not_wait_for_one(bench):
    stopped, other = (bench.start({"m": module("identity")}) for _ in range(2))
    (worker,) = stopped.stats()["workers"].values()
    call(stopped.stop)
    wait_until(lambda: not is_alive(worker["pids"][0]))
    with pytest.raises(RuntimeError, match="its own thread"):
        call(other.infer, {"x": 1})
    assert other.infer({"x": 2})["y"] == 2


def test_a_module_is_not_blamed_for_a_loop_that_stalls_while_its_order_is_half_written(bench):
    pipeline = bench.start({"m": module("identity", timeout_ms=1000, stateful=True)})
    # A mask rides in the order, however large it is.
    request = pipeline._request({"x": np.ones(MB, bool)}, None, None, None)
    request.keep = True

    def submit_and_stall():
        pipeline._engine.submit(request)
        background_loop().call_soon(time.sleep, 1.2)

    call(submit_and_stall)
    assert pipeline.get_output(request.ticket)["y"].all()


def test_a_parameters_name_that_cannot_be_sent_harms_nothing(bench):
    pipeline = bench.start({"m": module("Shift", args=bench.args)}, params={"p": "m"})
    pipeline.set_params("p", {"by": 2})
    with pytest.raises(stagewise.InputError, match="printable"):
        pipeline.set_params("p", {"by\udc80": 1})
    assert pipeline.infer({"x": 1})["y"] == 3


def test_a_ticket_that_a_stop_has_overtaken_gives_the_refusal(bench):
    pipeline, held = bench.start({"m": module("identity")}), threading.Event()
    post(lambda: held.wait() and pipeline._engine.stop())
    ticket = pipeline.run({"x": 1})
    held.set()
    with pytest.raises(stagewise.StoppedError):
        pipeline.get_output(ticket)
