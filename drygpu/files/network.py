"""Let a run read over HTTP, and refuse any other request: it would carry values that are made up.

Only an HTTP client may connect, and each request that it sends must only read. We look at the bytes
themselves, before any encryption, so the rule holds for every client and for older connections too.
"""

import re
import socket
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from drygpu import lines
from drygpu.files import connector
from drygpu.files.diversion import Diversion, current
from drygpu.patches import GUARDS
from drygpu.trace import TraceError

# The modules that connect for urllib, requests, httpx, aiohttp and tornado.
_HTTP_CLIENTS = "http.client", "urllib3", "httpcore", "anyio", "aiohttp", "aiohappy", "tornado"
# Those that connect a run's own processes: a loader's workers, or the two ends of a socket pair.
_OWN_PROCESSES = "multiprocess", "torch.multiprocessing"
_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r\n")
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03")  # its plain text is checked before it is encrypted
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)  # to a WebSocket, which can send anything
_WAKE_UP = b"\0"  # what asyncio sends to its own loop, which on Windows is over loopback
_LONGEST_HEADER = 2**14
_INTERNET = socket.AF_INET, socket.AF_INET6
_ADVICE = (
    "A simulated run has no real values, so it may only read over HTTP. Switch that off, or allow "
    "it with --allow-network (in a block, allow_network=True)."
)

_reading: WeakSet[Any] = WeakSet()  # connections whose last request was allowed


def only_reads(method: str, path: str) -> bool:
    """Whether an HTTP request changes nothing. Hugging Face's hub takes two such ones as a POST."""
    if method == "POST":
        return "/paths-info/" in path or path.endswith("/api/validate-yaml")
    return method in ("GET", "HEAD", "OPTIONS", "CONNECT")  # the last opens a tunnel for HTTPS


def refusal(diversion: Diversion, what: str) -> TraceError:
    """An error for the line that does `what`. The report has it even if the code catches it."""
    diversion.refused_requests[f"The code {what} at {lines.short_line()}, which was refused."] = (
        None
    )
    return TraceError(f"{lines.explain(what)}\n{_ADVICE}")


def _guarded() -> Diversion | None:
    diversion = current()
    return diversion if diversion and not diversion.limits.allows_network else None


@GUARDS.replaces("socket:socket", "connect connect_ex", when=_guarded)
def _connect(diversion: Diversion, original: Any, connection: socket.socket, address: Any) -> Any:
    if connection.type == socket.SOCK_DGRAM:  # this sends nothing, and finds the host's own address
        return original(connection, address)
    _require_a_client(diversion, address)
    if not (diversion.limits.connector and connection.family in _INTERNET):
        return original(connection, address)
    try:
        connector.connect(diversion.limits.connector, connection, address)
    except OSError as error:
        if original.__name__ == "connect":
            raise
        return error.errno
    return None if original.__name__ == "connect" else 0


def _require_a_client(diversion: Diversion, address: Any) -> None:
    """Raise unless the code that connects is an HTTP client, or joins the run's own processes."""
    for frame in lines.frames():
        module = str(frame.f_globals.get("__name__"))
        makes_a_pair = module == "socket" and frame.f_code.co_name.endswith("socketpair")
        if makes_a_pair or module.startswith((*_HTTP_CLIENTS, *_OWN_PROCESSES)):
            return
    raise refusal(diversion, f"connects to {_address_text(address)}")


@GUARDS.replaces("ssl:SSLObject", "write", when=_guarded)
@GUARDS.replaces("ssl:SSLSocket", "send write", when=_guarded)
@GUARDS.replaces("socket:socket", "send sendall", when=_guarded)
def _send(
    diversion: Diversion, original: Any, connection: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    _check(diversion, connection, data)
    return original(connection, data, *args, **kwargs)


@GUARDS.replaces("socket:socket", "sendto sendfile", when=_guarded)
def _send_otherwise(
    diversion: Diversion, original: Any, connection: Any, *args: Any, **kwargs: Any
) -> Any:
    if connection.family not in _INTERNET:
        return original(connection, *args, **kwargs)
    place = _address_text(args[-1]) if original.__name__ == "sendto" else _peer_of(connection)
    raise refusal(diversion, f"sends data to {place}")


def _send_in_parts(
    diversion: Diversion, original: Any, connection: Any, parts: Any, *args: Any
) -> Any:
    parts = list(parts)
    _check(diversion, connection, parts[0] if parts else b"")
    return original(connection, parts, *args)


if hasattr(socket.socket, "sendmsg"):  # which Windows lacks
    GUARDS.replaces("socket:socket", "sendmsg", when=_guarded)(_send_in_parts)


@GUARDS.replaces("asyncio.windows_events:IocpProactor", "connect send sendto", when=_guarded)
def _through_the_proactor(
    diversion: Diversion,
    original: Any,
    proactor: Any,
    connection: Any,
    what: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """On Windows, asyncio gives the system a socket's handle, and calls none of its methods."""
    if getattr(connection, "family", None) in _INTERNET:
        if original.__name__ == "connect":
            _require_a_client(diversion, what)
        else:
            _check(diversion, connection, what)
    return original(proactor, connection, what, *args, **kwargs)


def _check(diversion: Diversion, connection: Any, data: Any) -> None:
    """Raise unless `data` starts or continues a request that only reads."""
    if getattr(connection, "family", socket.AF_INET) not in _INTERNET:
        return
    start = bytes(memoryview(data).cast("B")[:_LONGEST_HEADER])
    if request := _REQUEST.match(start):
        method = request[1].decode()
        path = request[2].decode("latin-1").partition("?")[0]  # the query may hold a secret
        if only_reads(method, path) and not _UPGRADE.search(start):
            _reading.add(connection)
            return
        _reading.discard(connection)
        raise refusal(diversion, f"sends {method} {path} to {_peer_of(connection)}")
    if _TLS_RECORD.match(start):
        _reading.add(connection)  # so that the rest of a record that was sent in part can follow
    elif connection not in _reading and start != _WAKE_UP:
        raise refusal(diversion, f"sends data to {_peer_of(connection)}")


def _peer_of(connection: Any) -> str:
    if name := getattr(connection, "server_hostname", None):
        return name
    with suppress(OSError, AttributeError):
        return _address_text(connection.getpeername())
    return "a server"


def _address_text(address: Any) -> str:
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else str(address)
