"""Three nodes: the server's, which runs no replica, and `left` and `right`.

A Ray driver must itself run on a node, so most checks are in inside/, and run by a pytest there.
"""

import re
import subprocess
import sys

import pytest
from support.ray_cluster import ADDRESS, Cluster
from support.waiting import wait_until

pytestmark = pytest.mark.timeout(600)

# All of tests/behaviour passes too, but takes minutes: each test starts its own actors.
BEHAVIOUR = [
    "test_api.py::test_cancelled_and_late_work_never_starts",
    "test_api.py::test_stop_drains_and_results_stay_fetchable",
    "test_batching.py::test_padding_groups_similar_lengths_and_is_trimmed_back",
    "test_concurrency.py::test_calls_run_at_once[meet_async-parallel]",
    "test_faults.py::test_a_call_whose_process_dies_is_retried",
    "test_faults.py::test_a_hung_call_fails_and_its_replica_is_replaced",
    "test_flow.py::test_conditions_and_joins",
    "test_flow.py::test_for_each_over_rows",
    "test_flow.py::test_a_stateful_module_is_called_in_the_order_of_acceptance",
    "test_generation.py::test_a_generation_outlives_its_worker",
    "test_json.py::test_a_value_arrives_exact",
    "test_params.py::test_earlier_requests_see_the_old_values_and_later_ones_the_new",
    "test_sessions.py::test_objects_stay_in_their_replica_and_are_closed_once",
    "test_streams.py::test_a_reader_can_yield_while_its_input_is_silent",
    "test_streams.py::test_a_reader_that_dies_is_fed_again",
    "test_tensors.py::test_tensors_arrive_exact",
]
SERVER = """
import os, sys, stagewise
pipeline = stagewise.Pipeline(sys.argv[1])
pipeline.run({"x": 600})
print("ready", flush=True)
ending = sys.stdin.readline().strip()
if ending == "kill":
    os.kill(os.getpid(), 9)
if ending == "exit":
    sys.exit()
pipeline.stop(drain=False)
print("stopped", flush=True)
sys.stdin.readline()
"""


@pytest.fixture(scope="module")
def cluster(namespaces):
    with Cluster() as cluster:
        cluster.start_head(cpus=0)
        cluster.add_node("left", cpus=8, gpus=1)
        cluster.add_node("right", cpus=8)
        yield cluster


def start_pytest(cluster, *arguments):
    options = ["-q", "-pno:cacheprovider", "--durations=5", f"--basetemp={cluster.folder}/shared"]
    env = {"STAGEWISE_TEST_RAY": ADDRESS, "STAGEWISE_TEST_CLUSTER": str(cluster.folder)}
    with (cluster.folder / "pytest.log").open("w") as log:
        command = [sys.executable, "-m", "pytest", *options, *arguments]
        return cluster.head.start(*command, env=env, stdout=log, stderr=log)


def assert_passes(cluster, process):
    status, log = process.wait(), (cluster.folder / "pytest.log").read_text()
    print(log)
    assert status == 0
    assert re.search(r"\d+ passed", log) and not re.search(r"\d+ skipped", log)


def actors(cluster):
    script = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n'"
    listings = [node.run("sh", "-c", script) for node in cluster.nodes.values()]
    return sum(len(re.findall("^ray::Stagewise", text, re.MULTILINE)) for text in listings)


def test_behaviour_is_as_on_one_machine(cluster):
    assert_passes(cluster, start_pytest(cluster, *(f"tests/behaviour/{t}" for t in BEHAVIOUR)))


def test_work_across_nodes(cluster):
    assert_passes(cluster, start_pytest(cluster, "tests/ray/inside/check_nodes.py"))


def test_minilm_split_over_two_nodes(cluster):
    from huggingface_hub import hf_hub_download

    # The nodes cannot download.
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    (cluster.private / "minilm.onnx").symlink_to(model)
    assert_passes(cluster, start_pytest(cluster, "tests/ray/inside/check_minilm.py"))


@pytest.mark.parametrize("ending", ["stop", "exit", "kill"])
def test_a_server_leaves_no_actor_behind(cluster, ending):
    (cluster.private / "nap.py").write_text("import time\ndef nap(x): time.sleep(int(x))")
    (config := cluster.private / "nap.yaml").write_text(
        "cluster: {ray: auto}\noutputs: [nap.y]\nmodules:\n"
        "  nap: {python: nap.py:nap, inputs: {x: inputs.x}, outputs: [y], worker: {replicas: 2}}"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with cluster.head.start(sys.executable, "-c", SERVER, config, text=True, **pipes) as server:
        assert server.stdout.readline() == "ready\n"
        wait_until(lambda: actors(cluster) == 2, "only this server's actors are there")
        print(ending, file=server.stdin, flush=True)
        assert server.stdout.readline() == ("stopped\n" if ending == "stop" else "")
        wait_until(lambda: actors(cluster) == 0, "the actors are gone")
        assert "starting it again" not in server.communicate()[1]


def test_losing_a_node(cluster):
    """Last, since the node stays dead."""
    process = start_pytest(cluster, "tests/ray/inside/check_node_loss.py")
    signal = cluster.folder / "kill-right"
    wait_until(lambda: signal.exists() or process.poll() is not None, "it is time", seconds=300)
    cluster.nodes["right"].kill()
    signal.unlink(missing_ok=True)
    assert_passes(cluster, process)
