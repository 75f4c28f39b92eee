"""hf:// files through the Hub's own client, against a small Hub on loopback."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from support.installs import run

REVISIONS = ("main", "refs/pr/1", "refs/convert/onnx", "new/idea")
# The client reads its settings at import, so each set of them takes a process.
SCRIPT = """
import os, sys
from stagewise import ConfigError
from stagewise.backends import resolve_file
for text in sys.argv[1:]:
    try:
        path = resolve_file(f"hf://owner/{text}", "/")
        print(os.listdir(path) if os.path.isdir(path) else open(path).read())
    except ConfigError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    """Every file holds its revision and its path."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        if self.server.is_blocked or "/resolve/" not in self.path:
            return self.reply(403, {})
        revision, path = map(unquote, self.path.partition("/resolve/")[2].split("/", 1))
        if revision not in REVISIONS:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        body = f"{revision}: {path}".encode()
        commit, tag = (hashlib.sha1(data).hexdigest() for data in (revision.encode(), body))
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": tag}, body)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return body


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_blocked = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def fetch(*texts, offline="0"):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": offline}
        env |= {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "HF_HUB_DISABLE_TELEMETRY": "1"}
        env |= {"no_proxy": "127.0.0.1"}
        return run(sys.executable, "-c", SCRIPT, *texts, cwd=tmp_path, env=env).splitlines()

    return fetch


def test_a_revision_may_be_a_git_reference(fetch):
    expected = {
        "repo/refs/pr/1/a": "main: refs/pr/1/a",
        "repo@refs/pr/1/onnx/a": "refs/pr/1: onnx/a",
        "repo@refs%2Fpr%2F1/a": "refs/pr/1: a",
        "repo@refs/convert/onnx/a": "refs/convert/onnx: a",
        "repo@new%2Fidea/a": "new/idea: a",
    }
    *found, mistake = fetch(*expected, "repo@new/idea/a")
    assert found == list(expected.values())
    assert "no revision 'new'; write a slash in a branch's name as %2F" in mistake


def test_without_the_hub_the_cache_serves_and_a_miss_says_why(hub, fetch, tmp_path):
    assert fetch("repo/folder/a") == ["main: folder/a"]
    hub.is_blocked = True
    misses = ("repo/b", "repo@refs/pr/1/a", "other/a", "other")
    for offline, cause in [("1", "offline mode (HF_HUB_OFFLINE)"), ("0", "403 Forbidden")]:
        file, folder, *errors = fetch("repo/folder/a", "repo/folder", *misses, offline=offline)
        assert (file, folder, len(errors)) == ("main: folder/a", "['a']", len(misses))
        for error in errors:
            assert f"not in the cache ({tmp_path})" in error and cause in error
