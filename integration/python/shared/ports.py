"""Ports for the servers that tests start."""

import contextlib
import socket

# The kernel gives out none of these by itself, so each stays free until its server has bound it.
_PORTS = iter(range(21000, 29000))


def free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
