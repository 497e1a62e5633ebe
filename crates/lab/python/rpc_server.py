"""Runs the stock Neutron RPC server, with its policies loaded before its threads start.

Left to the first two calls that need them, the loading races, and one port stays DOWN.
"""

import sys
from importlib import import_module

# The broker and oslo.config know the program by this name.
sys.argv[0] = "neutron-rpc-server"
# It chooses the threading backend, so it comes before any other of Neutron's modules.
command = import_module("neutron.cmd.server")


def serve() -> None:
    import_module("neutron.policy").init()
    command.rpc.rpc_server()


command.server.boot_server(serve)
