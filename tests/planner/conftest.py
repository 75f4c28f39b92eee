import shutil
from pathlib import Path

import pytest
import yaml


@pytest.fixture(autouse=True)
def patient(monkeypatch, tmp_path_factory):
    """What is measured must not depend on how busy the machine is."""
    monkeypatch.setenv("STAGEWISE_MEASURE_S", "100")
    monkeypatch.setenv("STAGEWISE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def write(tmp_path):
    """Writes a pipeline file beside stages.py. Modules with no `inputs` read the one before."""
    shutil.copy(Path(__file__).with_name("stages.py"), tmp_path)

    def write(modules, name="pipeline.yaml", **keys):
        source = "inputs.x"
        for module, entry in modules.items():
            entry.setdefault("inputs", {"x": source})
            if "python" in entry:
                entry["python"] = f"stages.py:{entry['python']}"
                entry.setdefault("outputs", ["y"])
            source = f"{module}.y"
        inputs = {"x": {"dtype": "float32"}}
        document = {"inputs": inputs, "modules": modules, "outputs": {"y": source}, **keys}
        (tmp_path / name).write_text(yaml.safe_dump(document, sort_keys=False))
        return tmp_path / name

    return write
