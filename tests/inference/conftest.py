import pytest
from support.inference import write_models, write_streaming_models
from support.servers import Server


@pytest.fixture(scope="session")
def models_server(tmp_path_factory):
    """Serves `support.inference.MODELS`; the folder's `spare` is left unloaded."""
    folder = tmp_path_factory.mktemp("models")
    with Server(*write_models(folder), folder, "--rest-port", "0") as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="session")
def streams_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    with Server(*write_streaming_models(folder), "--rest-port", "0") as server:
        server.folder = folder
        yield server
