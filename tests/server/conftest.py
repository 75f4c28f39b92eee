import itertools

import pytest
from support.behaviour import Bench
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


class Served(Bench):
    """Starts its pipelines on a server, by default in serial mode."""

    numbers = itertools.count()

    def __init__(self, folder, server):
        super().__init__(folder)
        self.server, self.client = server, server.client()

    def start(self, modules, outputs=None, **keys):
        self.pipelines.append(self._load(f"p{next(self.numbers)}", modules, outputs, keys))
        return self.pipelines[-1]

    def reload(self, pipeline, modules, outputs=None, **keys):
        self._load(pipeline.name, modules, outputs, keys)

    def _load(self, name, modules, outputs, keys):
        path = self.write(modules, outputs, name, **{"mode": "serial", **keys})
        path.replace(self.server.folder / path.name)
        return self.client.init(name, reload=True)


@pytest.fixture(scope="session")
def open_server(tmp_path_factory):
    """Apart from `server`, whose list of pipelines is fixed."""
    folder = Bench(tmp_path_factory.mktemp("written")).folder
    write_pipeline(folder, "echo")
    with Server(folder) as server:
        server.folder = folder
        yield server
        assert "Unexpected" not in server.log
        assert "failed in the server" not in server.log


@pytest.fixture
def served(tmp_path, open_server):
    served = Served(tmp_path, open_server)
    yield served
    served.close()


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
