"""The server's HTTP routes."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import Final, TypeAlias

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from bitlathe.errors import BitlatheError
from bitlathe.llm.server.access import Access
from bitlathe.llm.server.bodies import Json, parse_body
from bitlathe.llm.server.completions import ChatRequest, CompletionRequest
from bitlathe.llm.server.errors import ApiError
from bitlathe.llm.server.jobs import Event, GenerationRequest, Usage, Writer
from bitlathe.llm.server.messages import MessagesRequest
from bitlathe.llm.server.metrics import Metrics
from bitlathe.llm.server.responses import ResponsesRequest
from bitlathe.llm.server.service import Service
from bitlathe.llm.server.tokens import DetokenizeRequest, TokenizeRequest

_Route: TypeAlias = Callable[[Request], Awaitable[Response]]

_HEADERS: Final[dict[int, dict[str, str]]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
}


def create_app(service: Service, access: Access, body_bytes: int) -> FastAPI:
    async def check_sender(request: Request) -> None:
        access.check_sender(request.headers)

    async def check_key(request: Request) -> None:
        access.check_key(request.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_sender)])
    if access.origins:
        app.add_middleware(CORSMiddleware, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    keyed, metrics = APIRouter(dependencies=[Depends(check_key)]), Metrics(lambda: service.health())
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "bitlathe"}

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok", **service.health()})

    @keyed.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @keyed.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return _json(card)

    def generating(kind: type[GenerationRequest]) -> _Route:
        async def route(request: Request) -> Response:
            return _GenerationResponse(service, metrics, parse_body(await _body(request, body_bytes), kind))

        return route

    def converting(kind: type[TokenizeRequest | DetokenizeRequest]) -> _Route:
        async def route(request: Request) -> Response:
            body = parse_body(await _body(request, body_bytes), kind)
            service.check_model(body.model)
            return _json(await service.tokenising(partial(body.answer, service.engine)))

        return route

    keyed.post("/v1/chat/completions")(generating(ChatRequest))
    keyed.post("/v1/completions")(generating(CompletionRequest))
    keyed.post("/v1/responses")(generating(ResponsesRequest))
    keyed.post("/v1/messages")(generating(MessagesRequest))
    keyed.post("/tokenize")(converting(TokenizeRequest))
    keyed.post("/detokenize")(converting(DetokenizeRequest))

    @keyed.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body = parse_body(await _body(request, body_bytes), MessagesRequest)
        service.check_model(body.model)
        return _json({"input_tokens": await service.count_tokens(body)})

    @keyed.get("/metrics")
    async def figures() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"there is no route {request.method} {request.scope['path']:.80}. Try POST /v1/chat/completions."
            return _json(ApiError(message, "unknown_route").body, error.status_code, dict(error.headers or {}))
        return _error_response(ApiError.of(error), request.scope)

    for kind in (BitlatheError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(keyed)
    return app


class _GenerationResponse(Response):
    """A response that generates while it is sent, streamed or not, and is cancelled when the client leaves."""

    def __init__(self, service: Service, metrics: Metrics, request: GenerationRequest) -> None:
        super().__init__()
        self._service, self._metrics, self._request, self._has_begun = service, metrics, request, False
        self._start = time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with asyncio.TaskGroup() as group:
            answering, leaving = map(group.create_task, (self._answer(scope, receive, send), client_leaves()))
            answering.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request, writer = self._service, self._request, None
        try:
            with service.admitting(request):
                writer = request.writer(await service.replies(request), service.name, service.engine.tokenizer)
                whole = await self._generate(writer, send)
            # Its place in the queue is free by now, so a client's next request never finds this one in its way.
            self._metrics.requests.labels(HTTPStatus.OK.value).inc()
            self._metrics.duration.observe(time.perf_counter() - self._start)
            if whole is None:
                await self._send_events(send, writer.closing(), is_last=True)
            else:
                await _json(whole)(scope, receive, send)
        except Exception as cause:
            self._metrics.requests.labels(int((error := ApiError.of(cause)).status)).inc()
            if writer and self._has_begun:
                await self._send_events(send, writer.failing(error), is_last=True)
            else:
                await _error_response(error, scope)(scope, receive, send)

    async def _generate(self, writer: Writer, send: Send) -> Json | None:
        """The whole response, unless it is streamed."""
        streams, kept, is_first = self._request.stream, [], True
        try:
            async with aclosing(self._service.pieces(writer.replies)) as pieces:
                if streams:
                    await self._send_events(send, writer.opening())
                async for piece in pieces:
                    if is_first:
                        self._metrics.first_token.observe(time.perf_counter() - self._start)
                    is_first = False
                    if streams:
                        await self._send_events(send, writer.events(piece))
                    else:
                        kept.append(piece)
        finally:
            self._metrics.count(Usage.of(writer.replies))
        return None if streams else writer.whole(kept)

    async def _send_events(self, send: Send, events: Iterable[Event], is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        if body := "".join(map(_event_text, events)):
            await send({"type": "http.response.body", "body": body.encode(), "more_body": not is_last})


def _event_text(event: Event) -> str:
    data = event.data if isinstance(event.data, str) else json.dumps(event.data)
    return f"event: {event.name}\n" * bool(event.name) + f"data: {data}\n\n"


async def _body(request: Request, limit: int) -> bytes:
    """Read a JSON body, holding no more than `limit` bytes whatever length was declared."""
    # A browser sends a form or plain text to any server, but JSON only to one that has agreed to it.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        message = "the body is not declared to be JSON. Send the header `Content-Type: application/json`."
        raise ApiError(message, "unsupported_media_type", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
    message = f"the body has more than {limit} bytes. Shorten it, or start the server with a larger --body-bytes."
    too_large, body = ApiError(message, "body_too_large", HTTPStatus.REQUEST_ENTITY_TOO_LARGE), bytearray()
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for part in request.stream():
            if len(body) + len(part) > limit:
                raise too_large
            body += part
    except ClientDisconnect:
        raise ApiError("the body was cut off.", "invalid_json") from None
    return bytes(body)


def _error_response(error: ApiError, scope: Scope) -> Response:
    return _json(
        error.anthropic_body if scope["path"].startswith("/v1/messages") else error.body,
        error.status,
        _HEADERS.get(error.status),
    )


def _json(body: Json, status: int = HTTPStatus.OK, headers: dict[str, str] | None = None) -> Response:
    """A JSON response in ASCII, since a message may quote a client's lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(body), status, headers, "application/json")
