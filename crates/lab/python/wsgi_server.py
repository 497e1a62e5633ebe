"""Serves the WSGI application of a module on the controller: `wsgi_server.py MODULE PORT`."""

import sys
from importlib import import_module
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server


class Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 128


module, port = sys.argv[1:]
# The applications parse the command line as they are imported.
del sys.argv[1:]
application = import_module(module).application
make_server("192.0.2.1", int(port), application, server_class=Server).serve_forever()
