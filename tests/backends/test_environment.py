"""What a Python module finds around it: its device, and ONNX Runtime's telemetry switch."""

import os
import shutil
import subprocess
import sys

import pytest

import stagewise

# Stands in for the CUDA driver, with as many GPUs as the variable says.
DRIVER = """
#include <stdlib.h>
int cuInit(unsigned flags) { int n = atoi(getenv("GPUS")); return n > 0 ? 0 : n ? 803 : 100; }
int cuDeviceGetCount(int *count) { *count = atoi(getenv("GPUS")); return 0; }
int cuCtxSynchronize(void) { return getenv("CUDA_STATUS") ? atoi(getenv("CUDA_STATUS")) : 0; }
"""
STAGES = """
import os
from concurrent.futures import ThreadPoolExecutor
import stagewise
AT_IMPORT = os.environ.get("ORT_DISABLE_TELEMETRY", "unset")
with open(os.path.join(os.path.dirname(__file__), "imports"), "a") as log:
    print(AT_IMPORT, file=log)
class Where:
    def __init__(self):
        self.device = stagewise.current_device()
    async def __call__(self, x):
        return [self.device, stagewise.current_device()]
def fails_with(x):
    if x or "CUDA_STATUS" in os.environ:
        if x == 700:
            os.environ["CUDA_STATUS"] = "700"
        raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
    return os.getpid()
def on_a_thread(x):
    return ThreadPoolExecutor().submit(stagewise.current_device).result()
"""
RUN = """
import sys, stagewise
with stagewise.Pipeline(sys.argv[1], mode=sys.argv[2]) as pipeline:
    print(*(value.tolist() for value in pipeline.infer({"x": 0}).values()))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not shutil.which("cc") or sys.platform != "linux":
        pytest.skip("needs a C compiler on Linux")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(folder)


def write(bench, name, **workers):
    (bench.folder / "stages.py").write_text(STAGES)
    keys = {"python": f"stages.py:{name}", "inputs": {"x": "inputs.x"}, "outputs": ["y"]}
    modules = {module: {**keys, "worker": worker} for module, worker in workers.items()}
    return bench.write(modules, {module: f"{module}.y" for module in modules})


def run(path, mode, env):
    command = [sys.executable, "-c", RUN, path, mode]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_a_device_that_is_not_there_is_an_error(bench, mode):
    with pytest.raises(stagewise.ConfigError, match="module 'm': device cuda:999 is not there"):
        stagewise.Pipeline(write(bench, "Where", m={"device": "cuda:999"}), mode=mode)


@pytest.mark.parametrize(
    ("gpus", "reason"), [(0, "sees 0 GPUs"), (1, "sees 1 GPU,"), (-1, "failed with error 803")]
)
def test_the_driver_is_asked_in_the_workers_environment(bench, driver, gpus, reason):
    worker = {"device": "cuda:1", "env": {"LD_LIBRARY_PATH": driver, "GPUS": gpus}}
    with pytest.raises(stagewise.ConfigError, match=f"cuda:1 is not there: .* {reason}"):
        stagewise.Pipeline(write(bench, "Where", m=worker))


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_a_module_knows_its_device(bench, driver, mode):
    path = write(bench, "Where", a={"device": "cuda:1"}, b={})
    done = run(path, mode, {**os.environ, "LD_LIBRARY_PATH": driver, "GPUS": "2"})
    assert done.stdout == "['cuda:1', 'cuda:1'] ['cpu', 'cpu']\n", done.stderr


def test_so_do_its_threads(bench, driver):
    worker = {"device": "cuda:1", "env": {"LD_LIBRARY_PATH": driver, "GPUS": 2}}
    with stagewise.Pipeline(write(bench, "on_a_thread", m=worker)) as pipeline:
        assert pipeline.infer({"x": 0})["m"] == "cuda:1"


def test_only_a_fatal_cuda_error_takes_its_replica_out_of_service(bench, driver):
    worker = {"device": "cuda:0", "env": {"LD_LIBRARY_PATH": driver, "GPUS": 1}}
    with stagewise.Pipeline(write(bench, "fails_with", m=worker)) as pipeline:
        first = pipeline.infer({"x": 0})["m"]
        with pytest.raises(stagewise.ModuleError, match="CUBLAS_STATUS_EXECUTION_FAILED"):
            pipeline.infer({"x": 1})
        assert pipeline.infer({"x": 0})["m"] == first
        with pytest.raises(stagewise.ModuleError):
            pipeline.infer({"x": 700})
        assert pipeline.infer({"x": 0})["m"] != first


def test_in_serial_mode_a_fatal_cuda_error_says_what_to_do(bench, driver):
    env = {**os.environ, "LD_LIBRARY_PATH": driver, "GPUS": "1", "CUDA_STATUS": "700"}
    done = run(write(bench, "fails_with", m={"device": "cuda:0"}), "serial", env)
    assert "ModuleError: module 'm' raised" in done.stderr
    assert "after CUDA error 700, the process must be restarted" in done.stderr


@pytest.mark.parametrize(("mode", "imports"), [("parallel", 2), ("serial", 1)])
@pytest.mark.parametrize(("given", "found"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_it_was_turned_on(bench, mode, imports, given, found):
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = run(write(bench, "Where", m={}), mode, env | given)
    assert bench.lines("imports") == [found] * imports, done.stderr
