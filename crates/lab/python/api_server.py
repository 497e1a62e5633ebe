"""Serves the stock Neutron API in the lab. Neutron ships it only as a WSGI application."""

import faulthandler
import io
import json
import os
import time
from importlib.metadata import version
from typing import Any

# A start that hangs shows where in the log.
faulthandler.dump_traceback_later(60)

if version("neutron").startswith("21."):
    from neutron.cmd.eventlet.server import main_api_eventlet

    application = main_api_eventlet()
else:
    from neutron.wsgi import api

    application = api.application

# Only now, since older releases swap the modules under these for eventlet's.
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server


class Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 128


def noting_port_calls(environ: dict[str, Any], start_response: Any) -> Any:
    """Notes each call that changes a port, for the lab's timelines."""
    method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
    if method != "GET" and path.startswith("/v2.0/ports"):
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        with open(os.environ["LAB_PORT_CALLS"], "a") as calls:
            calls.write(json.dumps([time.time(), method, path, body.decode()]) + "\n")
    return application(environ, start_response)


server = make_server("192.0.2.1", 9696, noting_port_calls, server_class=Server)
faulthandler.cancel_dump_traceback_later()
server.serve_forever()
