"""The system shared memory extension, through tritonclient's gRPC and HTTP clients."""

import os
import uuid
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from support.inference import write_models, write_streaming_models
from support.servers import Door, Server
from support.waiting import wait_until
from tritonclient.utils import InferenceServerException, serialize_byte_tensor
from tritonclient.utils import shared_memory as shm

from stagewise.executor.tensors.packing import LatePacker, unpack

pytestmark = pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs Linux")

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    paths = [*write_models(folder), *write_streaming_models(folder)]
    paths = [path for path in paths if Path(path).stem in ("scale", "hold", "count")]
    with Server(*paths, "--rest-port", "0", "--allow-shared-memory") as server:
        yield server


class Caller:
    """A client, and a file of 64 bytes that starts with X and is registered as `r`."""

    def __init__(self, api, target):
        self.api, self.client = api, api.InferenceServerClient(target)
        self.key = f"/stagewise-test-{uuid.uuid4().hex}"
        self.file = Path(f"/dev/shm{self.key}")
        self.file.write_bytes(X.tobytes() + bytes(32))
        self.client.register_system_shared_memory("r", self.key, 64)

    def tensor(self, name, shape, datatype, *place):
        return self.api.InferInput(name, shape, datatype).set_shared_memory(*place)

    def output(self, name, *place):
        output = self.api.InferRequestedOutput(name)
        if place:
            output.set_shared_memory(*place)
        return output

    def scale(self, source=("r", 32), target=("r", 32, 32), shape=(2, 4)):
        x = self.tensor("x", shape, "FP32", *source)
        return self.client.infer("scale", [x], outputs=[self.output("y", *target)])


@pytest.fixture(params=["grpc", "http"])
def caller(request, server):
    target = server.target if request.param == "grpc" else server.rest_url.removeprefix("http://")
    caller = Caller(getattr(tritonclient, request.param), target)
    yield caller
    caller.file.unlink(missing_ok=True)
    caller.client.unregister_system_shared_memory()
    caller.client.close()


def refusal(call, *args, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*args, **options)
    return caught.value.message()


@pytest.mark.parametrize("rows", [2, 10_000, 1_100_000])
def test_tensors_in_and_beside_shared_memory(caller, rows):
    x, client = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4), caller.client
    key, size = f"{caller.key}-2", x.nbytes
    memory = shm.create_shared_memory_region(key, key, 16 + 2 * size)
    try:
        shm.set_shared_memory_region(memory, [x], offset=16)
        client.register_system_shared_memory("big", key, 2 * size, offset=16)
        note = caller.api.InferInput("note", [1], "BYTES")
        note.set_data_from_numpy(np.array([b"hi"], object))
        inputs = [caller.tensor("x", x.shape, "FP32", "big", size), note]
        outputs = [caller.output("y", "big", size, size), caller.output("note")]
        result = client.infer("scale", inputs, outputs=outputs)
        assert result.as_numpy("note").tolist() == [b"hi"]
        y = result.get_output("y")
        if caller.api is tritonclient.http:
            assert y == {"name": "y", "datatype": "FP32", "shape": [rows, 4]}
        else:
            assert y.shape == [rows, 4]
        expected = bytes(16) + x.tobytes() + (2 * x).tobytes()
        assert Path(f"/dev/shm{key}").read_bytes() == expected
    finally:
        shm.destroy_shared_memory_region(memory)


def test_regions_are_listed_and_unregistered(caller):
    client = caller.client
    status = client.get_system_shared_memory_status("r")
    if caller.api is tritonclient.http:
        assert status == [{"name": "r", "key": caller.key, "offset": 0, "byte_size": 64}]
    else:
        assert (status.regions["r"].key, status.regions["r"].byte_size) == (caller.key, 64)
    client.register_system_shared_memory("other", caller.key, 64)
    client.unregister_system_shared_memory("r")
    assert "no shared memory region 'r'" in refusal(client.get_system_shared_memory_status, "r")
    assert "no shared memory region 'r'" in refusal(caller.scale)
    assert np.array_equal(caller.scale(("other", 32), ()).as_numpy("y"), 2 * X)


def test_bad_registrations_are_refused(caller, tmp_path):
    register = caller.client.register_system_shared_memory
    assert "already registered" in refusal(register, "r", caller.key, 8)
    assert "its object has 64" in refusal(register, "s", caller.key, 64, 1)
    assert "No such file" in refusal(register, "s", f"{caller.key}-absent", 8)
    (outside := tmp_path / "outside").write_bytes(bytes(8))
    assert "must be a name" in refusal(register, "s", f"/../..{outside}", 8)
    caller.file.unlink()
    caller.file.symlink_to(outside)
    assert "cannot use" in refusal(register, "s", caller.key, 8)
    caller.file.unlink()
    os.mkfifo(caller.file)
    assert "not a shared memory object" in refusal(register, "s", caller.key, 0)


def test_a_place_that_does_not_fit_is_refused(caller):
    before = caller.file.read_bytes()
    assert "go beyond" in refusal(caller.scale, ("r", 32, 40))
    assert "at least 0" in refusal(caller.scale, ("r", 32, -8))
    assert "takes 32" in refusal(caller.scale, ("r", 16))
    assert "output 'y' takes 32 bytes" in refusal(caller.scale, target=("r", 16, 32))
    assert caller.file.read_bytes() == before
    os.truncate(caller.file, 1 << 40)
    caller.client.register_system_shared_memory("sparse", caller.key, 1 << 40)
    assert "max_memory_mb" in refusal(caller.scale, ("sparse", 1 << 40), shape=(1 << 36, 4))


def test_a_region_that_shrinks_or_vanishes_fails_only_its_request(caller):
    data = caller.file.read_bytes()
    os.truncate(caller.file, 8)
    assert "its object has 8" in refusal(caller.scale)
    caller.file.write_bytes(data)
    caller.scale()
    assert caller.file.read_bytes() == X.tobytes() + (2 * X).tobytes()
    with caller.file.open():
        caller.file.unlink()
        assert "No such file" in refusal(caller.scale)
        caller.file.write_bytes(data)
    assert "made anew" in refusal(caller.scale)


@pytest.mark.parametrize("rows", [10_000, 1_100_000])
def test_a_large_input_that_cannot_be_read_fails_only_its_request(caller, rows):
    x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4)
    caller.file.write_bytes(x.tobytes())
    caller.client.register_system_shared_memory("big", caller.key, x.nbytes)
    os.truncate(caller.file, 8)
    with pytest.raises(InferenceServerException, match="its object has 8") as caught:
        caller.scale(("big", x.nbytes), (), x.shape)
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    caller.file.write_bytes(x.tobytes())
    small = caller.scale(("big", 32), ())
    assert np.array_equal(small.as_numpy("y"), 2 * X)
    caller.scale(("big", x.nbytes), ("big", x.nbytes), x.shape)
    assert caller.file.read_bytes() == (2 * x).tobytes()


def test_numbers_that_are_read_late_are_packed_with_or_without_a_buffer():
    def fill(target):
        target[:] = X.tobytes()

    memory = np.zeros(64, np.uint8)
    stored = LatePacker(np.zeros_like(X), fill).pack_into(7, memory)
    assert np.array_equal(unpack(stored, {7: memory}.get), X)
    assert np.array_equal(unpack(LatePacker(np.zeros_like(X), fill).pack()), X)


@pytest.mark.parametrize("caller", ["grpc"], indirect=True)
def test_a_region_that_shrinks_while_its_request_runs(caller, tmp_path):
    door, errors = Door(tmp_path), []
    text = serialize_byte_tensor(np.array(door.request("a")["key"], object)).item()
    caller.file.write_bytes(text.ljust(2048))
    caller.client.register_system_shared_memory("text", caller.key, 2048)
    key = caller.tensor("key", [], "BYTES", "text", len(text))
    caller.client.start_stream(lambda result, error: errors.append(error))
    caller.client.async_stream_infer("hold", [key], outputs=[caller.output("key", "text", 2048)])
    wait_until(lambda: door.starts("a"))
    os.truncate(caller.file, 0)
    door.open()
    caller.client.stop_stream()
    assert "its object has 0" in errors[0].message() and not caller.file.read_bytes()


@pytest.mark.parametrize("caller", ["grpc"], indirect=True)
def test_the_limit_on_regions_and_a_decoupled_output(caller):
    client, errors = caller.client, []
    for number in range(1023):
        client.register_system_shared_memory(str(number), caller.key, 8)
    assert "1024" in refusal(client.register_system_shared_memory, "more", caller.key, 8)
    client.start_stream(lambda result, error: errors.append(error))
    x = caller.tensor("x", [1], "INT64", "r", 8, 32)
    client.async_stream_infer("count", [x], outputs=[caller.output("y", "r", 8)])
    client.stop_stream()
    assert "would overwrite" in errors[0].message()
