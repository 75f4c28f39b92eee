"""The comparison harness: it runs, it notices a wrong answer, and it judges targets fairly."""

import json
import subprocess
import sys

import pytest
from support.examples import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")


@pytest.fixture(autouse=True)
def harness_on_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.mark.parametrize(
    ("name", "systems"),
    [
        ("hop", "stagewise,stream,api"),
        ("streams", "stagewise,rest"),
        ("sessions", "stagewise"),
        ("rest-big", "rest,rest-shm"),
    ],
)
def test_a_tiny_run_records_every_round(tmp_path, name, systems):
    path = tmp_path / "results.json"
    flags = ["--only", name, "--systems", systems, "--rounds", "2"]
    command = [sys.executable, ROOT / "benchmarks/compare.py", *flags, "--seconds", "0.05"]
    done = subprocess.run([*command, "--results", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    section = json.loads(path.read_text())["sections"][name]
    rounds = {system: len(entry["figures"]["loaded"]["rate"]) for system, entry in section.items()}
    assert rounds == dict.fromkeys(systems.split(","), 2)


def test_another_requests_answer_is_wrong_even_after_a_right_one(tmp_path):
    from harness.protocols import HTTP, Script
    from harness.workloads import write_workload
    from peers.workload import Workload, WrongAnswer

    write_workload("hop", tmp_path / "hop")
    workload = Workload(tmp_path / "hop")
    script, answers = Script(workload, HTTP), workload.answers()
    script.check(0, answers[0].tobytes())
    with pytest.raises(WrongAnswer):
        script.check(0, answers[1].tobytes())


def test_a_target_is_judged_against_the_best_peer_once_all_are_measured(tmp_path):
    from harness.results import Results
    from harness.targets import verdicts

    results = Results(tmp_path / "results.json")

    def verdict_after(rates):
        for system, rate in rates.items():
            results.record("embed", system, {"loaded": {"rate": [rate]}}, {}, "lean")
        wanted = "embed, as shipped", "throughput / best peer's"
        (verdict,) = [v for v in verdicts(results) if (v.workload, v.measure) == wanted]
        return verdict

    assert verdict_after({"stagewise": 240, "triton": 100}).values == []
    verdict = verdict_after({"mosec": 200, "ray-serve": 50, "ray-graph": 70, "infinity": 90})
    assert (verdict.values, verdict.is_met) == ([1.2], False)
    assert verdict_after({"stagewise": 270}).is_met


def test_a_run_on_another_machine_replaces_only_its_own_sections(tmp_path, monkeypatch):
    from harness import results, tables

    path = tmp_path / "results.json"
    runs = [("old", "hop", "triton"), ("old", "big", "triton"), ("new", "big", "stagewise")]
    for machine, section, system in runs:
        monkeypatch.setattr(results, "describe_machine", machine.__str__)
        results.Results(path).record(section, system, {"loaded": {"rate": [1]}}, {}, "lean")
    saved = results.Results(path)
    assert [list(saved.section(name)) for name in ("hop", "big")] == [["triton"], ["stagewise"]]
    assert tables.TABLES["hop"](saved).endswith(f"`{results.describe_commit()}` on old.")
    assert tables.TABLES["big"](saved).endswith(" on new.")
