import pytest
from support.servers import PIPELINES, Door, Server, write_pipeline
from support.waiting import wait_until


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name in PIPELINES:
        write_pipeline(folder, name)
    return folder


@pytest.fixture(scope="session")
def server(folder):
    with Server(folder) as server:
        yield server
        assert "Unexpected" not in server.log


@pytest.fixture(scope="session")
def client(server):
    return server.client()


@pytest.fixture
def door(tmp_path):
    door = Door(tmp_path)
    yield door
    door.open()


@pytest.fixture
def hold(client, door):
    """The `hold` pipeline, which every test must leave with all its places free."""
    pipeline = client.init("hold")
    yield pipeline
    door.open()
    wait_until(lambda: pipeline.stats()["requests"]["running"] == 0)
    assert pipeline.stats()["requests"]["unfetched"] == 0
