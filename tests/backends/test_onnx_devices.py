"""What is asked of ONNX Runtime for a GPU. A stand-in for CUDA runs the sessions on the CPU."""

import numpy as np
import pytest
from support.models import add_model, text_model

import stagewise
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
