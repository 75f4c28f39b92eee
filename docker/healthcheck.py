"""The image's health check: succeeds if the server in this container says that it is ready."""

import http.client
import os
import sys

try:
    connection = http.client.HTTPConnection(
        "127.0.0.1", int(os.environ["STAGEWISE_HTTP_PORT"]), timeout=4
    )
    connection.request("GET", "/readyz")
    reply = connection.getresponse()
except (KeyError, ValueError) as error:
    sys.exit(f"the health check needs a port number in STAGEWISE_HTTP_PORT: {error}")
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"the server does not answer: {error}")
if reply.status != 200:
    sys.exit(f"the server is not ready: {reply.status} {reply.reason}")
