"""Tokens, TLS, and the paths that a server keeps to."""

import json

import pytest
from support.servers import Server, command_line, issue_certificates, write_pipeline

import stagewise
from stagewise.proto import pipeline_executor_pb2 as pb
from stagewise.server.access import Access
from stagewise.server.address import resolve_address

TOKEN, ADMIN = "user-s3cret", "admin-s3cret"
CONTROL = {"Init", "Stop", "SetParams"}


@pytest.fixture(scope="module")
def guarded(folder, tmp_path_factory):
    admin_file = tmp_path_factory.mktemp("secrets") / "admin"
    admin_file.write_text(f"\ufeff{ADMIN}\r\n")
    flags = ("--admin-token-file", admin_file, "--log-level", "debug")
    with Server(folder / "variables.yaml", *flags, env={"STAGEWISE_TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return issue_certificates(tmp_path_factory.mktemp("certificates"))


def code_of(server, method, authorization):
    """The status of a call with an empty request."""
    path = f"/stagewise.v1.PipelineExecutor/{method.name}"
    metadata = [("authorization", authorization)] if authorization else []
    if method.client_streaming:
        call = server.channel().stream_stream(path)(iter([]), metadata=metadata)
        return call.code().name
    return server.channel().unary_unary(path).future(b"", metadata=metadata).code().name


@pytest.mark.parametrize(
    "method", [*pb.DESCRIPTOR.services_by_name["PipelineExecutor"].methods], ids=lambda m: m.name
)
def test_every_call_needs_its_token(guarded, method):
    for header in (None, "Bearer wrong", f"Bearer {TOKEN[:-1]}", TOKEN, f"Basic {ADMIN}"):
        assert code_of(guarded, method, header) == "UNAUTHENTICATED"
    admitted = {"OK", "NOT_FOUND"}
    expected = {"PERMISSION_DENIED"} if method.name in CONTROL else admitted
    assert code_of(guarded, method, f"bearer {TOKEN}") in expected
    assert code_of(guarded, method, f"Bearer {ADMIN}") in admitted


def test_health_needs_no_token(guarded):
    assert guarded.health() == "SERVING"


def test_no_token_reaches_workers_logs_errors_or_describe(guarded):
    pipeline = guarded.client(token=TOKEN).pipeline("variables")
    variables = next(pipeline.map([{"x": 0}]))["y"].tolist()
    assert any(variable.startswith("PATH=") for variable in variables)
    with pytest.raises(stagewise.AuthError) as forbidden:
        pipeline.stop()
    with pytest.raises(stagewise.AuthError) as wrong:
        guarded.client(token="other-s3cret").list()
    with pytest.raises(stagewise.ConfigError) as malformed:
        guarded.client(token="s3cret\n")
    seen = [variables, pipeline.describe(), pipeline.stats(), guarded.log]
    assert "s3cret" not in f"{seen} {forbidden.value} {wrong.value} {malformed.value}"


@pytest.mark.parametrize(
    ("settings", "may_control"),
    [
        ({"loopback": True}, {None, TOKEN, ADMIN}),
        ({"loopback": True, "token": TOKEN}, {TOKEN}),
        ({"loopback": True, "admin_token": ADMIN}, {ADMIN}),
        ({"loopback": False}, set()),
        ({"loopback": False, "token": TOKEN}, set()),
        ({"loopback": False, "admin_token": ADMIN}, {ADMIN}),
        ({"loopback": False, "allow_control": True}, {None, TOKEN, ADMIN}),
        ({"loopback": False, "allow_control": True, "token": TOKEN}, {TOKEN}),
    ],
)
def test_who_may_control(settings, may_control):
    def is_admitted(token, control):
        try:
            Access(**settings).check(token and f"Bearer {token}", control=control)
        except stagewise.AuthError:
            return False
        return True

    assert {token for token in (None, TOKEN, ADMIN) if is_admitted(token, True)} == may_control
    assert is_admitted(None, False) == ("token" not in settings)


def test_only_loopback_counts_as_loopback(server):
    assert server.target.startswith("127.0.0.1:")
    hosts = ["127.0.0.1", "localhost", "[::1]", "0.0.0.0", "::", "0"]
    assert [host for host in hosts if resolve_address(host, 0).is_loopback] == hosts[:3]


def test_tls(tmp_path, pem):
    identity = ("--tls-cert", pem / "server.pem", "--tls-key", pem / "server.key")
    with Server(tmp_path, *identity) as server:
        assert server.client(tls_ca=pem / "ca.pem").list() == {}
        for options in ({}, {"tls": True}, {"tls_ca": pem / "stranger.pem"}):
            with pytest.raises(stagewise.UnavailableError):
                server.client(**options).list()


def test_mutual_tls_from_python_and_the_command_line(folder, pem):
    variables = {
        "STAGEWISE_PATHS": folder / "scale.yaml",
        "STAGEWISE_MODE": "serial",
        "STAGEWISE_TLS_CERT": pem / "server.pem",
        "STAGEWISE_TLS_KEY": pem / "server.key",
        "STAGEWISE_TLS_CLIENT_CA": pem / "ca.pem",
        "STAGEWISE_TOKEN": TOKEN,
    }

    def states(name):
        identity = {"tls_cert": pem / f"{name}.pem", "tls_key": pem / f"{name}.key"} if name else {}
        return server.client(token=TOKEN, tls_ca=pem / "ca.pem", **identity).list()

    with Server(env=variables) as server:
        assert states("client") == {"scale": "ready"}
        for name in (None, "stranger"):
            with pytest.raises(stagewise.UnavailableError):
                states(name)
        done = command_line(
            *("run", "scale", "--target", server.target, "-i", "x=[4]", "--json"),
            *("--tls-ca", pem / "ca.pem", "--tls-cert", pem / "client.pem"),
            *("--tls-key", pem / "client.key"),
            env={"STAGEWISE_TOKEN": TOKEN},
        )
    assert json.loads(done.stdout)["y"] == [8]


def test_bad_certificates_are_named(pem):
    cases = [
        ({"tls_cert": pem / "client.pem"}, "the key is missing"),
        (
            {"tls_cert": pem / "client.pem", "tls_key": pem / "server.key"},
            "its unencrypted private",
        ),
        ({"tls_ca": pem / "ca.key"}, "holds no PEM certificate"),
        ({"tls_ca": pem / "nope.pem"}, "cannot read .*nope.pem"),
        ({"tls_ca": (pem / "ca.key").read_text()}, "cannot read PEM text given in place"),
    ]
    for options, cause in cases:
        with pytest.raises(stagewise.ConfigError, match=cause):
            stagewise.Client("127.0.0.1:0", **options)


def test_init_takes_names_and_keeps_inside_the_served_folder(server, client, folder, tmp_path):
    outside = write_pipeline(tmp_path, "echo").rename(tmp_path / "outside.yaml")
    (folder / "link.yaml").symlink_to(outside)
    (folder / "linked").symlink_to(tmp_path)
    (tmp_path / "pipeline.yaml").write_text(outside.read_text())
    relative = f"../{tmp_path.relative_to(folder.parent)}/outside"
    for name in (str(outside), relative, "outside", "link", "linked", "echo.yaml", "", "a\nforged"):
        with pytest.raises(stagewise.NotFoundError):
            client.init(name)
    assert "\nforged" not in server.log


def test_two_files_with_one_name_are_both_named(client, folder):
    for stem in ("left", "right"):
        write_pipeline(folder, stem, "name: twin\ninputs: [x]\noutputs: [inputs.x]")
    with pytest.raises(stagewise.ConfigError, match=r"left\.yaml and .*right\.yaml share the name"):
        client.init("twin")
