"""Make the connections that are allowed, in a process where Linux forbids all others.

Landlock can stop native code and other programs from connecting, but it cannot tell them from an
HTTP client. It binds only the thread that asks for it, and what that thread later starts. So one
thread is started first, and stays free. A client that network.py allows passes its socket to that
thread, from this process or from a worker, and gets it back connected.

It uses `_socket`, whose class has no stand-ins.
"""

import _socket
import json
import socket
import sys
import threading
import uuid
from contextlib import closing
from typing import Any

from drygpu.files.diversion import switched_off

_MOST_BYTES = 4096  # of a message
_ONLY_ON_LINUX = "Only Linux can forbid connections, so only it has a connector"


def start() -> str:
    """Start the thread, and return the address at which it listens."""
    if sys.platform != "linux":
        raise OSError(_ONLY_ON_LINUX)
    address = f"\0drygpu-{uuid.uuid4().hex}"  # a name with no file
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()
    return address


def _serve(listener: socket.socket) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_connect_for, args=(client,), daemon=True).start()


def _connect_for(client: socket.socket) -> None:
    if sys.platform != "linux":
        raise OSError(_ONLY_ON_LINUX)
    with client, switched_off():
        message, [descriptor], _, _ = socket.recv_fds(client, _MOST_BYTES, 1)
        address, timeout = json.loads(message)
        with closing(_socket.socket(fileno=descriptor)) as connection:
            connection.settimeout(timeout)
            failure = None
            try:
                connection.connect(tuple(address))
            except OSError as error:
                failure = error.args
        client.send(json.dumps(failure).encode())


def connect(connector: str, connection: socket.socket, address: Any) -> None:
    """Do what `connection.connect(address)` would, through the thread that is at `connector`."""
    if sys.platform != "linux":
        raise OSError(_ONLY_ON_LINUX)
    with switched_off(), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.settimeout(None)
        client.connect(connector)
        request = json.dumps([address, connection.gettimeout()]).encode()
        socket.send_fds(client, [request], [connection.fileno()])
        failure = json.loads(client.recv(_MOST_BYTES))
    if failure == ["timed out"]:  # the one error that has no number
        raise TimeoutError(*failure)
    if failure:
        raise OSError(*failure)
