"""What the commands that serve a page share: a port, a token, and running until told to stop.

The libraries of the `web` extra are imported on use, so `require_extra` can name a missing one.
"""

import errno
import ipaddress
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from calitune.core.errors import CalituneError

if TYPE_CHECKING:
    from fastapi import FastAPI

LOOPBACK = "127.0.0.1"
MODULES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")


def require_extra(command: str) -> None:
    if missing := [name for name in MODULES if not find_spec(name)]:
        raise CalituneError(f"{command} needs {missing[0]}: install calitune's `web` extra.")


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket; port 0 takes any free one. Clients wait there until `run` starts."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CalituneError(f"port {port} is in use. Choose another with --port.") from None
        raise CalituneError(f"cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Or an answer's body would wait some 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def token_check(token: str) -> Callable[..., Awaitable[None]]:
    """A FastAPI dependency that requires `Authorization: Bearer TOKEN`, or `?token=` in the URL."""
    from fastapi import Depends, HTTPException, Request
    from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

    bearer = HTTPBearer(auto_error=False)

    async def check(
        request: Request, header: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]
    ) -> None:
        given = header.credentials if header else request.query_params.get("token", "")
        if not secrets.compare_digest(given.encode(), token.encode()):
            problem = "The token is wrong." if given else "Send `Authorization: Bearer TOKEN`."
            raise HTTPException(401, problem, headers={"WWW-Authenticate": "Bearer"})

    return check


def run(app: "FastAPI", listener: socket.socket, announce: Callable[[str], object]) -> None:
    """Give `announce` the address, and serve. On Ctrl-C or SIGTERM, finish what was accepted."""
    import uvicorn

    # There is no access log, since an address may hold the token.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))

    def stop(*_: object) -> None:
        server.should_exit = True

    # Uvicorn raises the signal again once it has finished, which would end with an error status.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    announce(address_of(listener))
    server.run([listener])
