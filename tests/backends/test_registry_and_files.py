import io
import os
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError
from support.backends import load
from support.models import add_model, matmul_model

from stagewise import ConfigError
from stagewise.backends import resolve_file
from stagewise.executor.backends.registry import find_backend, kinds
from stagewise.executor.system import files

PLUGIN = """
from stagewise.backends import Backend, Instance, Signature, TensorType

class Constant(Instance):
    def __init__(self, value): self.value = value
    def run(self, inputs, call): return {"y": self.value}

class ConstantBackend(Backend):
    def inspect(self, spec, resources): return Signature({}, {"y": TensorType()})
    def load(self, spec, signature, resources): return Constant(spec.target)
"""


def test_a_package_adds_a_kind(tmp_path, monkeypatch):
    (tmp_path / "constant_kind.py").write_text(PLUGIN)
    (info := tmp_path / "constant_kind-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: constant-kind\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[stagewise.backends]\nconstant = constant_kind:ConstantBackend\n"
        "broken = constant_kind:Missing\nwrong = builtins:dict\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert kinds()[:3] == ("onnx", "python", "remote")
    assert "constant" in kinds() and not any(kind.startswith("_") for kind in kinds())
    assert load("constant", "seven")() == {"y": "seven"}
    for kind, message in {"broken": "does not load", "wrong": "subclass", "onx": "'onnx'"}.items():
        with pytest.raises(ConfigError, match=message):
            find_backend(kind)


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_onnx_runtime_is_imported_late_and_without_telemetry(tmp_path, given, expected):
    script = f"""
import os, sys, types
from stagewise.backends import ModuleSpec
from stagewise.executor.backends.registry import find_backend
find_backend("python")
find_backend("onnx").locate(ModuleSpec("m", "onnx", {str(add_model(tmp_path / "m.onnx"))!r}, "/"))
assert not {{"onnx", "onnxruntime"}} & set(sys.modules)
from stagewise.executor.backends.onnx.runtime import library
# A stand-in, so that the real library never starts with its telemetry on.
sys.modules["onnxruntime"] = types.SimpleNamespace(disable_telemetry_events=lambda: print("off"))
library()
print(os.environ["ORT_DISABLE_TELEMETRY"])
"""
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    env |= {"ORT_DISABLE_TELEMETRY": given} if given else {}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()
    assert printed == ["off"] * (expected == "1") + [expected]


def test_paths_start_from_the_folder(tmp_path):
    (tmp_path / "real" / "configs").mkdir(parents=True)
    (file := tmp_path / "real" / "model.onnx").touch()
    (tmp_path / "link").symlink_to(tmp_path / "real" / "configs")
    (tmp_path / "dangling").symlink_to("gone")
    assert resolve_file("../model.onnx", str(tmp_path / "real" / "configs")) == str(file)
    assert resolve_file(str(file), "/elsewhere") == str(file)
    assert os.path.samefile(resolve_file("../model.onnx", str(tmp_path / "link")), file)
    mistakes = {
        "real/modle.onnx": "did you mean 'real/model.onnx'",
        "dangling": "a link to gone",
        "s3://bucket/model.onnx": "local path or hf://",
        "hf://owner": "must look like",
        "hf://owner/repo/../x": "must look like",
        "": "expected a path",
    }
    for text, message in mistakes.items():
        with pytest.raises(ConfigError, match=message):
            resolve_file(text, str(tmp_path))


def test_a_hub_folder_shows_progress_only_while_a_download_lasts(monkeypatch):
    monkeypatch.setattr(files, "_BAR_DELAY_S", 100)

    def show(seconds):
        def download(*_, tqdm_class, **__):
            # The Hub renames its bars, which redraws them.
            bar = tqdm_class(total=1, file=screen, disable=False)
            bar.start_t -= seconds
            bar.set_description("Download complete")
            bar.close()
            return "/"

        screen = io.StringIO()
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        resolve_file("hf://owner/repo", "/")
        return screen.getvalue()

    assert show(0) == ""
    assert "Download complete" in show(200)


def test_a_hub_model_brings_its_external_data(tmp_path, monkeypatch):
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshot"
    matmul_model(remote / "onnx" / "m.onnx", np.eye(40, dtype=np.float32) * 2, external=True)
    asked = []

    def download(repository, path, revision):
        asked.append((repository, path, revision))
        if not (remote / path).is_file():
            raise EntryNotFoundError(path)
        # Each in a folder of its own, which no version of ONNX Runtime follows by itself.
        (blob := tmp_path / f"blobs{len(asked)}" / "blob").parent.mkdir()
        blob.write_bytes((remote / path).read_bytes())
        (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / path).symlink_to(blob)
        return str(snapshot / path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(snapshot))
    loaded = load("onnx", "hf://owner/repo@v1/onnx/m.onnx")
    assert asked == [("owner/repo", "onnx/m.onnx", "v1"), ("owner/repo", "onnx/m.onnx.data", "v1")]
    assert (loaded(x=np.ones((1, 40), np.float32))["y"] == 2).all()
    assert resolve_file("hf://owner/repo/onnx", "/") == str(snapshot / "onnx")
    with pytest.raises(ConfigError, match="has no file or folder 'nothing'"):
        resolve_file("hf://owner/repo/nothing", "/")
