"""The routes of one worker process, and who may use them."""

import asyncio
import contextlib
import hmac
import logging
import signal
import time
import zlib
from collections.abc import AsyncIterator
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from emberstore import __version__
from emberstore._base import checks
from emberstore.errors import EmberstoreError
from emberstore.serve import gauges, protocol
from emberstore.serve.options import Options
from emberstore.serve.protocol import Refusal
from emberstore.serve.worker import Worker

_PROBES = ("/v2/health/live", "/v2/health/ready")  # these need no token, and tell nothing
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
# Handing a request to a thread costs more than a cached lookup of this many bytes of ids.
_MAX_INLINE_BYTES = 128 << 10
_MAX_JOINED_BYTES = 512 << 10  # A larger answer is sent in its parts, which spares a copy.


def make_app(options: Options) -> Starlette:
    routes = _Routes(options)
    models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    return Starlette(
        routes=[
            *(Route(f"{model}/infer", routes.infer, methods=["POST"]) for model in models),
            *(Route(model, routes.metadata) for model in models),
            *(Route(f"{model}/config", routes.config) for model in models),
            *(Route(f"{model}/ready", routes.model_ready) for model in models),
            Route("/v2/repository/index", routes.index, methods=["POST"]),
            Route("/v2/health/live", routes.live),
            Route("/v2/health/ready", routes.ready),
            Route("/v2", routes.server),
            Route("/metrics", routes.metrics),
        ],
        middleware=[Middleware(_RequireToken, options.token)] if options.token else [],
        exception_handlers=dict.fromkeys(
            (Refusal, HTTPException, EmberstoreError, MemoryError, ClientDisconnect), _on_error
        ),
        lifespan=routes.lifespan,
    )


class _RequireToken:
    def __init__(self, app: ASGIApp, token: bytes) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in _PROBES:
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), self._token)
            if not (matches and scheme.lower() == "bearer"):
                error = 'this server needs its token, in the header "Authorization: Bearer TOKEN"'
                app = JSONResponse({"error": error}, 401, {"www-authenticate": "Bearer"})
        await app(scope, receive, send)


class _Routes:
    """Starlette runs those that are not coroutines on its threads."""

    _worker: Worker

    def __init__(self, options: Options) -> None:
        self._options = options

    @contextlib.asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        """A worker takes no connection until it is warm, so until then it has nothing to drain."""
        draining = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._worker = Worker(self._options)
        signal.signal(signal.SIGTERM, draining)
        with contextlib.closing(self._worker):
            yield

    async def infer(self, request: Request) -> Response:
        worker, began, status = self._worker, time.perf_counter(), 500
        name = request.path_params["name"]
        try:
            _require_version(request)
            body = await _read_body(request, self._options.limits.body_bytes)
            arguments = name, body, request.headers.get(protocol.HEADER_LENGTH)
            if name in worker.in_memory and len(body) <= _MAX_INLINE_BYTES:
                parts = worker.infer(*arguments)
            else:
                parts = await asyncio.to_thread(worker.infer, *arguments)
            status = 200
        except Exception as error:
            status = _status_of(error)
            raise
        finally:
            # A name that a client made up must not become a label, or they would have no end.
            label = name if status == 200 or name in worker.names else ""
            worker.gauges.note_request(label, status, time.perf_counter() - began)
        return _response(parts)

    def metadata(self, request: Request) -> Response:
        return JSONResponse(protocol.metadata(*self._described(request)))

    def config(self, request: Request) -> Response:
        return JSONResponse(protocol.config(*self._described(request)))

    def model_ready(self, request: Request) -> Response:
        self._described(request)
        return self.ready(request)

    def index(self, _: Request) -> Response:
        entry = {"version": protocol.VERSION, "state": "READY"}
        return JSONResponse([{"name": name} | entry for name in self._worker.store.tables])

    async def live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    def ready(self, _: Request) -> Response:
        ready = False
        with contextlib.suppress(EmberstoreError):
            ready = self._worker.ready and bool(self._worker.store.tables)
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def server(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration", "parameters"]
        return JSONResponse(
            {"name": "emberstore", "version": __version__, "extensions": extensions}
        )

    def metrics(self, _: Request) -> Response:
        with contextlib.suppress(EmberstoreError):  # the count of errors is needed most just then
            self._worker.report()
        return Response(gauges.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _described(self, request: Request) -> tuple[str, int]:
        _require_version(request)
        with self._worker.store.pinned():
            table = self._worker.table(request.path_params["name"])
            return table.name, table.dim


def _response(parts: protocol.Parts) -> Response:
    if len(parts) == 1:
        return Response(parts[0], media_type="application/json")

    async def each() -> AsyncIterator[bytes | memoryview]:  # A plain iterator would take a thread.
        for part in parts:
            yield part

    size_bytes, kind = sum(map(len, parts)), "application/octet-stream"
    headers = {"content-length": str(size_bytes), protocol.HEADER_LENGTH: str(len(parts[0]))}
    if size_bytes > _MAX_JOINED_BYTES:
        return StreamingResponse(each(), headers=headers, media_type=kind)
    return Response(b"".join(parts), headers=headers, media_type=kind)


def _require_version(request: Request) -> None:
    if (version := request.path_params.get("version", protocol.VERSION)) != protocol.VERSION:
        raise Refusal(
            f"a table has the version {protocol.VERSION}, not {checks.show(version)}", 404
        )


async def _read_body(request: Request, limit_bytes: int) -> bytes:
    """It is refused as soon as it is known to be too large, packed or unpacked."""

    def require_within(size_bytes: int) -> None:
        if size_bytes > limit_bytes:
            raise Refusal(f"the body has more than {limit_bytes:,} bytes (--max-body)", 413)

    require_within(int(request.headers.get("content-length", 0)))
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and encoding not in _WINDOW_BITS:
        raise Refusal(f"Content-Encoding must be gzip or deflate, not {checks.show(encoding)}", 415)
    chunks, size_bytes = [], 0
    async for chunk in request.stream():
        require_within(size_bytes := size_bytes + len(chunk))
        chunks.append(chunk)
    body = b"".join(chunks)
    if encoding in _WINDOW_BITS:
        unpacker = zlib.decompressobj(_WINDOW_BITS[encoding])
        with contextlib.suppress(zlib.error):
            require_within(len(body := unpacker.decompress(body, limit_bytes + 1)))
        if not unpacker.eof:
            raise Refusal(f"the body is not whole {encoding} data")
    return body


def _status_of(error: Exception) -> int:
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, HTTPException):
        return error.status_code
    return {ClientDisconnect: 400, MemoryError: 503}.get(type(error), 500)


async def _on_error(request: Request, error: Any) -> Response:
    status, message, headers = _status_of(error), str(error) or type(error).__name__, None
    if isinstance(error, HTTPException):
        route = checks.show(f"{request.method} {request.scope['path']}")
        message, headers = f"this server only looks up, and has no route {route}", error.headers
    if status >= 500:
        logging.getLogger("emberstore").error("a request failed: %s", message)
    return JSONResponse({"error": message}, status, headers)
