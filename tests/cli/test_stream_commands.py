"""`run`, `bench` and `tune` on pipelines with streams or sessions."""

import json
import signal
import subprocess

import numpy as np
import pytest
from support.behaviour import Bench, streaming
from support.servers import COMMAND, Server, environment
from support.waiting import wait_until

from stagewise.cli import main


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("commands"))
    keys = {"mode": "serial", "inputs": {"x": {"dtype": "int64", "shape": []}}}
    outputs = {"y": {}, "square": {}, "total": {"final": True}}
    totals = {"count": streaming("count_with_total", outputs=outputs)}
    bench.write(totals, {name: f"count.{name}" for name in outputs}, "totals", **keys)
    bench.write({"count": streaming("count", args={"fails_at": 2})}, name="fails", **keys)
    endless = streaming("count", args={**bench.args, "size": 1000})
    bench.write({"count": endless}, name="endless", **keys | {"mode": "parallel"})
    history = {"y": {}, "history": {"dtype": "json"}}
    modules = {
        "chat": streaming("remember", state={"history": "history"}, outputs=history),
        "count": streaming("count", "chat.y"),
    }
    bench.write(modules, name="chat", **keys)
    tally = streaming("tally", args=bench.args, stateful="session", outputs=["y", "pid"])
    bench.write({"tally": tally}, name="tally", **keys | {"mode": "parallel"})
    (bench.folder / "in.jsonl").write_text('{"x": 1}\n{"x": 2}\n{"x": 3}\n')
    return bench


@pytest.fixture(scope="module")
def server(bench):
    with Server(bench.folder) as server:
        yield server


@pytest.fixture(params=["local", "served"])
def config(request, bench):
    """The arguments that name a pipeline."""
    if request.param == "local":
        return lambda name: [str(bench.folder / f"{name}.yaml")]
    server = request.getfixturevalue("server")
    return lambda name: [server.client().init(name).name, "--target", server.target]


@pytest.fixture
def stagewise(capfd, bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    return lambda *arguments: (main(arguments), *capfd.readouterr())


def lines_of(text):
    return list(map(json.loads, text.splitlines()))


def test_chunks_are_printed_and_saved(stagewise, config):
    run = "run", *config("totals"), "-i", "x=2"
    status, out, _ = stagewise(*run)
    names = [line.partition(":")[0] for line in out.splitlines()[::2]]
    assert (status, names) == (0, ["y[0]", "square[0]", "y[1]", "square[1]", "total"])
    _, out, _ = stagewise(*run, "--json", "-o", "out.npz")
    assert lines_of(out) == [{"y": 0, "square": 0}, {"y": 1, "square": 1}, {"total": 1}]
    assert dict(np.load("out.npz")) == dict(zip(names, [0, 0, 1, 1, 1], strict=True))
    assert stagewise(*run, "--json", "--outputs", "total")[:2] == (0, '{"total":1}\n')
    # A request that gives nothing but an error leaves the file alone.
    assert stagewise(*run, "-o", "out.npz", "--deadline", "0")[0] == 1
    assert len(np.load("out.npz")) == 5


def test_an_error_comes_after_the_chunks_before_it(stagewise, config):
    status, out, err = stagewise("run", *config("fails"), "-i", "x=5", "--json", "-o", "part.npz")
    assert (status, lines_of(out)) == (1, [{"y": 0}, {"y": 1}])
    assert "no 2" in err
    assert dict(np.load("part.npz")) == {"y[0]": 0, "y[1]": 1}


@pytest.mark.parametrize("status", [130, 141], ids=["Ctrl-C", "closed pipe"])
def test_leaving_an_endless_stream_closes_its_generator(bench, config, status):
    before = len(bench.lines("closed"))
    command = [*COMMAND, "run", *config("endless"), "-i", "x=-1", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        assert json.loads(process.stdout.readline())["y"][0] == 0
        if status == 130:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (status, b"")
    wait_until(lambda: len(bench.lines("closed")) == before + 1)


def test_a_command_is_one_session(stagewise, bench, config):
    assert stagewise("run", *config("chat"), "-i", "x=1", "--json")[:2] == (0, '{"y":0}\n')
    _, out, _ = stagewise("run", *config("chat"), "--jsonl", "in.jsonl")
    assert lines_of(out) == [{"y": [0]}, {"y": [0, 1]}, {"y": [0, 1, 2]}]
    before = len(bench.lines("closed"))
    _, out, _ = stagewise("run", *config("tally"), "--jsonl", "in.jsonl")
    assert lines_of(out) == [{"y": 1}, {"y": 3}, {"y": 6}]
    wait_until(lambda: len(bench.lines("closed")) == before + 1)


def test_each_session_of_bench_goes_once_through_the_lines(stagewise, bench):
    modules = {
        "sum": streaming("accumulate", state={"so_far": "so_far"}, outputs=["y", "so_far"]),
        "note": streaming("count", "sum.y", args=bench.args),
    }
    path = bench.write(modules, name="sums", mode="serial", limits={"max_sessions": 3})
    before = len(bench.lines("closed"))
    flags = "--jsonl", "in.jsonl", "--seconds", "0.3", "--concurrency", "5", "--json"
    status, out, _ = stagewise("bench", str(path), *flags)
    assert (status, set(json.loads(out)) >= {"alone", "loaded"}) == (0, True)
    assert set(bench.lines("closed")[before:]) == {"1", "3", "6"}


def test_a_tuned_file_keeps_its_streams_and_state(stagewise):
    flags = "--jsonl", "in.jsonl", "--seconds", "0.05", "--trials", "2", "-o", "tuned.yaml"
    assert stagewise("tune", "chat.yaml", *flags)[0] == 0
    _, out, _ = stagewise("run", "tuned.yaml", "--jsonl", "in.jsonl", "--mode", "serial")
    assert lines_of(out)[-1] == {"y": [0, 1, 2]}
