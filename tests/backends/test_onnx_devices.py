"""What is asked of ONNX Runtime for a GPU. A stand-in for CUDA runs the sessions on the CPU."""

import ctypes
from unittest.mock import Mock

import numpy as np
import pytest
from support.models import add_model, text_model, unary_model

import stagewise
from stagewise.executor.backends import devices
from stagewise.executor.backends.onnx import runtime
from stagewise.executor.backends.onnx.settings import CPU, read_settings

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


class FakeCuda:
    """Notes the provider and the outputs of each session, and refuses those in `refused`."""

    def __init__(self, monkeypatch):
        library = runtime.library()
        self.events, self.refused, fake = [], set(), self

        class Session(library.InferenceSession):
            def __init__(self, model, options, providers, **keys):
                super().__init__(model, options, [CPU], **keys)
                self.asked, output = [name for name, _ in providers], self.get_outputs()[0].name
                fake.events.append((*providers[0], output))
                if output in fake.refused:
                    raise RuntimeError("no kernel for it")

            def get_providers(self):
                return self.asked

        def preload():
            print("Failed to load libcudnn.so.9")
            self.events.append("preload")

        monkeypatch.setattr(library, "InferenceSession", Session)
        monkeypatch.setattr(library, "get_available_providers", lambda: [CUDA, CPU])
        monkeypatch.setattr(library, "preload_dlls", preload)
        runtime._preload_cuda.cache_clear()

        # An output that is bound to a GPU is in the host's memory, and says that it is on GPU 1.
        self.bound, self.driver, bind = [], Mock(), library.IOBinding.bind_output

        def bind_output(binding, name, *device):
            self.bound.append((name, *device))
            bind(binding, name)

        monkeypatch.setattr(library.IOBinding, "bind_output", bind_output)
        monkeypatch.setattr(library.OrtValue, "__dlpack_device__", lambda _: (2, 1))
        for name in ("cuCtxPushCurrent_v2", "cuCtxSynchronize"):
            getattr(self.driver, name).return_value = 0
        monkeypatch.setattr(devices, "_primary_context", lambda _: (self.driver, ctypes.c_void_p()))
        monkeypatch.setattr("stagewise.executor.backends.python.backend.check_device", Mock())


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def start(bench, device="cuda:1", model="add.onnx"):
    add_model(bench.folder / "add.onnx", shape=["n"])
    modules = {
        "a": {"onnx": model, "inputs": {"x": "inputs.x"}, "worker": "w"},
        "b": {"onnx": model, "inputs": {"x": "a.y"}, "worker": "w"},
    }
    return bench.start(modules, mode="serial", workers={"w": {"device": device}}, params={"p": "a"})


def test_each_provider_gets_bools_as_it_reads_them():
    tensorrt = {"trt_fp16_enable": True, "trt_int8_enable": False, "trt_min_subgraph_size": 1}
    listed = [{TENSORRT: tensorrt}, {CUDA: {"use_tf32": True}}]
    assert dict(read_settings({"providers": listed}).providers) == {
        TENSORRT: {
            "trt_fp16_enable": "True",
            "trt_int8_enable": "False",
            "trt_min_subgraph_size": "1",
        },
        CUDA: {"use_tf32": "1"},
    }


@pytest.mark.parametrize(
    "options",
    [
        lambda on: {"providers": [{CUDA: {"enable_cuda_graph": on}}]},
        lambda on: {"providers": [{TENSORRT: {"trt_cuda_graph_enable": on}}]},
        lambda on: {"session": {"ep.cudaexecutionprovider.enable_cuda_graph": on}},
    ],
)
def test_cuda_graphs_are_refused(options):
    for on in (True, 1, "True"):
        with pytest.raises(stagewise.ConfigError, match=r"cuda_graph.* is not supported"):
            read_settings(options(on))
    for off in (False, 0, "False"):
        read_settings(options(off))


def test_cudas_libraries_are_preloaded_once_and_only_for_a_gpu(bench, cuda, capsys):
    start(bench, "cpu")
    assert "preload" not in cuda.events
    cuda.events.clear()
    start(bench)
    assert cuda.events[0] == "preload" and cuda.events.count("preload") == 1
    printed = capsys.readouterr()
    assert not printed.out and "libcudnn" in printed.err


def test_a_fused_graph_is_opened_only_on_its_device(bench, cuda):
    assert start(bench).infer({"x": [1]})["y"].tolist() == [3]
    on_the_gpu = CUDA, {"device_id": "1"}
    # One for the ports of the model that both modules have, and one to serve.
    assert cuda.events[1:] == [(*on_the_gpu, "y"), (*on_the_gpu, "b.y")]


def test_a_device_that_refuses_the_fused_graph_runs_its_modules(bench, cuda, caplog):
    cuda.refused.add("b.y")
    pipeline = start(bench)
    assert "'a+b' runs module by module: as one graph, no kernel for it" in caplog.text
    assert pipeline.infer({"x": [1]})["y"].tolist() == [3]
    pipeline.set_params("p", {"w": np.float32(10)})
    with pytest.raises(stagewise.InputError, match="no initializer 'v'"):
        pipeline.set_params("p", {"v": 0})
    assert pipeline.infer({"x": [1]})["y"].tolist() == [12]


def test_what_would_change_a_result_is_not_fused_on_a_gpu_either(bench, cuda):
    graph = "g (float[n] x) => (float[n] y) <float w = {1}> { h = Cast<to = 10>(x) %s }"
    text_model(bench.folder / "half.onnx", graph % "f = Cast<to = 1>(h) y = Add(f, w)")
    assert start(bench, model="half.onnx").infer({"x": [1]})["y"].tolist() == [3]
    assert {output for *_, output in cuda.events[1:]} == {"y"}


LENT = """
import numpy as np
def peek(x):
    lent = np.from_dlpack(x)
    return x, f"{type(x).__name__} {lent.dtype} {lent.tolist()}"
"""


def start_around_python(bench, first, last, outputs=()):
    (bench.folder / "lent.py").write_text(LENT)
    peek = {"python": "lent.py:peek", "outputs": ["y", "seen"], "device_tensors": True}
    modules = {
        "a": {"onnx": first, "inputs": {"x": "inputs.x"}, "worker": "w"},
        "b": {**peek, "inputs": {"x": "a.y"}, "worker": "w"},
        "c": {"onnx": last, "inputs": {"x": "b.y"}, "worker": "w"},
    }
    outputs = {"y": "c.y", "seen": "b.seen", **dict(outputs)}
    return bench.start(modules, outputs, mode="serial", workers={"w": {"device": "cuda:1"}})


def copies(pipeline):
    return pipeline.stats()["memory"]["device_to_host_copies"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_tensors_pass_between_sessions_and_python_through_dlpack(bench, cuda, dtype):
    add_model(bench.folder / "add.onnx", dtype=dtype, shape=["n"])
    pipeline = start_around_python(bench, "add.onnx", "add.onnx", {"first": "a.y"})
    results = pipeline.infer({"x": [1, 2]}, outputs=["y", "seen"])
    assert results["y"].tolist() == [3, 4] and cuda.bound == [("y", "cuda", 1)]
    assert results["seen"].item() == f"DeviceTensor {dtype} {np.array([2, 3], dtype).tolist()}"
    assert copies(pipeline) == 1
    assert pipeline.infer({"x": [1, 2]})["first"].tolist() == [2, 3] and copies(pipeline) == 3
    assert pipeline.infer({"x": []})["y"].tolist() == []


def test_a_bool_output_goes_through_the_host(bench, cuda):
    unary_model(bench.folder / "not.onnx", "Not", dtype="bool", shape=["n"])
    pipeline = start_around_python(bench, "not.onnx", "not.onnx")
    results = pipeline.infer({"x": [True, False]})
    assert results["y"].tolist() == [True, False] and copies(pipeline) == 2
    assert results["seen"].item() == "ndarray bool [False, True]"


def test_a_device_tensor_of_the_wrong_type_is_named(bench, cuda):
    add_model(bench.folder / "add.onnx", shape=["n"])
    add_model(bench.folder / "int.onnx", dtype="int64", shape=["n"])
    pipeline = start_around_python(bench, "add.onnx", "int.onnx")
    with pytest.raises(stagewise.ModuleError, match=r"'c' failed: input 'x' must be int64, but"):
        pipeline.infer({"x": [1]})
    assert copies(pipeline) == 0


def test_an_error_in_queued_work_fails_the_module_that_queued_it(bench, cuda):
    add_model(bench.folder / "add.onnx", shape=["n"])
    pipeline = start_around_python(bench, "add.onnx", "add.onnx")
    cuda.driver.cuCtxSynchronize.return_value = 2
    with pytest.raises(stagewise.ModuleError, match="'a' failed: the CUDA driver reports error 2"):
        pipeline.infer({"x": [1]})
    calls = [call[0] for call in cuda.driver.method_calls]
    assert calls == ["cuCtxPushCurrent_v2", "cuCtxSynchronize", "cuCtxPopCurrent_v2"]


@pytest.mark.parametrize("refused", [set(), {"e.y"}], ids=["one graph", "module by module"])
def test_a_fused_module_takes_and_gives_device_tensors(bench, cuda, refused):
    cuda.refused |= refused
    add_model(bench.folder / "add.onnx", shape=["n"])
    (bench.folder / "lent.py").write_text(LENT)
    modules = {
        name: {"onnx": "add.onnx", "inputs": {"x": source}, "worker": "w"}
        for name, source in {"a": "inputs.x", "b": "a.y", "d": "c.y", "e": "d.y"}.items()
    }
    peek = {"python": "lent.py:peek", "outputs": ["y", "seen"], "device_tensors": True}
    modules["c"] = {**peek, "inputs": {"x": "b.y"}, "worker": "w"}
    workers = {"w": {"device": "cuda:1"}}
    pipeline = bench.start(modules, {"y": "e.y"}, mode="serial", workers=workers)
    assert pipeline.infer({"x": [1]})["y"].tolist() == [5]
    assert cuda.bound == [("b.y", "cuda", 1)] and copies(pipeline) == 1
