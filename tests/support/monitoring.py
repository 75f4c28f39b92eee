"""A pipeline with a known bottleneck, and ways to read a server's HTTP port."""

import http.client
import re
import shutil
import ssl

from prometheus_client.parser import text_string_to_metric_families

from . import stream_stages
from .servers import write_pipeline

# As a name, it must stay text in a page, a metric's label, a trace and a log.
ODD = '<img src=x onerror="alert(1)"> \\ é'

_STEPS = """
import time


def step(x, seconds=0):
    time.sleep(seconds)
    if (x < 0).any():
        raise ValueError("negative\\nWARNING a second line")
    return x + 1
"""
_CHAIN = f"""
inputs: {{x: {{dtype: float32, shape: [n]}}}}
modules:
  '{ODD}':
    python: steps.py:step
    args: {{seconds: 0.002}}
    inputs: {{x: inputs.x}}
    outputs: [y]
    worker: {{}}
  slow:
    python: steps.py:step
    args: {{seconds: 0.06}}
    inputs: {{x: '{ODD}.y'}}
    outputs: [y]
    batch: {{max_size: 2}}
    worker: {{replicas: 2}}
outputs: {{y: slow.y}}
"""
_TALK = """
mode: serial
modules:
  count: {python: streaming.py:count, inputs: {x: inputs.x}, outputs: [y]}
  sum:
    python: streaming.py:accumulate
    inputs: {x: count.y}
    for_each: [x]
    state: {so_far: so_far}
    outputs: [y, so_far]
outputs: {y: sum.y}
"""


def write_chain(folder):
    """`chain` has the stages ODD, which is quick, and `slow`, on two replicas."""
    (folder / "steps.py").write_text(_STEPS)
    return write_pipeline(folder, "chain", _CHAIN)


def write_talk(folder):
    """`talk` streams a session's running total of 0, 1, ... up to x, or for ever if x is -1."""
    shutil.copy(stream_stages.__file__, folder / "streaming.py")
    return write_pipeline(folder, "talk", _TALK)


def http_port(server):
    found = re.search(r"the status page is at https?://[\d.]+:(\d+)", server.log)
    return found and int(found[1])


def get(server, path, *, method="GET", tls: ssl.SSLContext | None = None, **headers):
    """The reply, with its body as `text`."""
    if tls:
        connection = http.client.HTTPSConnection("127.0.0.1", http_port(server), context=tls)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", http_port(server))
    try:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        reply.text = reply.read().decode()
        return reply
    finally:
        connection.close()


def scrape(server):
    """A function that gives the one sample with a name and some labels."""
    families = text_string_to_metric_families(get(server, "/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        (sample,) = (
            sample
            for sample in samples
            if sample.name == f"stagewise_{name}" and labels.items() <= sample.labels.items()
        )
        return sample.value

    return value
