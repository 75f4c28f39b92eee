"""The embed example's model as Stagewise runs it, for the peers and floors that get it too."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

from peers import converted


def write_converted(pipeline: Path, folder: Path) -> None:
    """With its padding skipped, and for the engine and the precision of `pipeline`."""
    from stagewise.executor.backends.onnx import engines, int8
    from stagewise.executor.backends.onnx.backend import file_of
    from stagewise.executor.backends.onnx.settings import INT8, OPENVINO, settings_of
    from stagewise.executor.config.loader import load_graph

    os.environ["HF_HUB_OFFLINE"] = "1"
    module = load_graph(pipeline).modules["encode"]
    settings, model = settings_of(module.spec), file_of(module.spec, module.signature).read()
    if settings.precision == INT8:
        int8.quantize(model, settings.engine)
    (folder / converted.GRAPH).write_bytes(model.SerializeToString())
    if settings.engine == OPENVINO:
        (folder / converted.PROPERTIES).write_text(json.dumps(engines.properties_for(settings, 1)))
        (folder / converted.PACKAGES).mkdir()
        package = Path(find_spec("openvino").origin).parent
        (folder / converted.PACKAGES / "openvino").symlink_to(package)
