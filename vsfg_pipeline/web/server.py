"""Run the HTTP server, and resolve the access token that a non-loopback address requires."""

import os
import re
import secrets
import socket
from contextlib import suppress

import uvicorn
from threadpoolctl import threadpool_limits

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.web.app import create_app
from vsfg_pipeline.web.middleware import is_loopback

TOKEN_VARIABLE = "VSFG_TOKEN"
TOKEN_FILENAME = "service-token"
_TOKEN_PATTERN = re.compile(r"[\w.~-]{16,}", re.ASCII)


def run_server(lake: Lake, host: str, port: int) -> None:
    """Serve `lake` on `host` and `port` until interrupted."""
    with _bind_socket(host, port) as listener:
        address = listener.getsockname()[0]
        token = resolve_token(lake, address)
        print("Loading the model and the index...", flush=True)
        app = create_app(lake, token, on_ready=lambda: print(_format_startup_message(address, port, token), flush=True))
        # Proxy headers are ignored, so that a client cannot spoof its scheme or address.
        config = uvicorn.Config(app, log_level="warning", proxy_headers=False, timeout_graceful_shutdown=5)
        # Idle BLAS threads busy-wait, and would compete with the model for CPU.
        with suppress(KeyboardInterrupt), threadpool_limits(1, "blas"):
            uvicorn.Server(config).run([listener])


def resolve_token(lake: Lake, address: str) -> str | None:
    """Return VSFG_TOKEN if set, else None for a loopback `address`, else the workspace's stored token.

    The stored token is created on first use and reused, so that browsers stay signed in across restarts.
    """
    source, token = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE)
    if not token:
        if is_loopback(address):
            return None
        path = lake.layout.lake / TOKEN_FILENAME
        if not path.exists():
            path.touch(0o600)
            path.write_text(secrets.token_hex(16), encoding="utf-8")
        source, token = str(path), path.read_text(encoding="utf-8", errors="replace").strip()
    if not _TOKEN_PATTERN.fullmatch(token):
        raise VsfgError(f"{source} must hold 16 or more letters, digits or dashes. Remove it to generate a token.")
    return token


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise VsfgError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Try another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Avoids a 40 ms delayed ACK on small responses.
    return listener


def _format_startup_message(address: str, port: int, token: str | None) -> str:
    host = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
    url = f"http://{host}:{port}/"
    if not token:
        return f"Open {url} in a browser. Ctrl-C stops the service."
    return (
        f"Open {url}#token={token} in a browser, or send the header 'Authorization: Bearer {token}'.\n"
        "Whoever has the token can see every photo and change labels, and HTTP is not encrypted: use a network that "
        "you trust. Ctrl-C stops the service."
    )
