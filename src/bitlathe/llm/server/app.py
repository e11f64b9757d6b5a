"""The server's HTTP routes."""

import asyncio
import json
import time
from contextlib import aclosing
from http import HTTPStatus
from typing import Final

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from bitlathe.llm.server.access import Access
from bitlathe.llm.server.errors import ApiError
from bitlathe.llm.server.protocol import ApiRequest, ChatRequest, CompletionRequest, parse_request
from bitlathe.llm.server.responses import Json, ResponseBuilder
from bitlathe.llm.server.service import Service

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
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "bitlathe"}

    @app.get("/health")
    async def health() -> Response:
        return _json(service.health())

    @v1.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return _json(card)

    @v1.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return _GenerationResponse(service, parse_request(await _body(request, body_bytes), ChatRequest))

    @v1.post("/completions")
    async def complete(request: Request) -> Response:
        return _GenerationResponse(service, parse_request(await _body(request, body_bytes), CompletionRequest))

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"there is no route {request.method} {request.scope['path']:.80}. Try POST /v1/chat/completions."
            return _json(ApiError(message, "unknown_route").body, error.status_code, dict(error.headers or {}))
        return _error_response(ApiError.of(error))

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(v1)
    return app


class _GenerationResponse(Response):
    """A response that generates while it is sent, streamed or not, and is cancelled when the client leaves."""

    def __init__(self, service: Service, request: ApiRequest) -> None:
        super().__init__()
        self._service, self._request, self._has_begun = service, request, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with asyncio.TaskGroup() as group:
            answering, leaving = map(group.create_task, (self._answer(scope, receive, send), client_leaves()))
            answering.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._service, self._request
        try:
            with service.admitting(request):
                replies = await service.replies(request)
                answer = ResponseBuilder(request, replies, service.name, service.engine.tokenizer)
                async with aclosing(service.pieces(replies)) as pieces:
                    if request.stream:
                        await self._send_events(send, *answer.opening())
                        async for piece in pieces:
                            await self._send_events(send, *answer.chunks(piece))
                    else:
                        whole = answer.whole([piece async for piece in pieces])
            # Its place in the queue is free by now, so a client's next request never finds this one in its way.
            if request.stream:
                await self._send_events(send, *answer.closing(), is_last=True)
            else:
                await _json(whole)(scope, receive, send)
        except Exception as error:
            if self._has_begun:
                await self._send_events(send, ApiError.of(error).body, is_last=True)
            else:
                await _error_response(ApiError.of(error))(scope, receive, send)

    async def _send_events(self, send: Send, *events: Json, is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        if body := "".join(f"data: {text}\n\n" for text in (*map(json.dumps, events), *["[DONE]"] * is_last)):
            await send({"type": "http.response.body", "body": body.encode(), "more_body": not is_last})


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


def _error_response(error: ApiError) -> Response:
    return _json(error.body, error.status, _HEADERS.get(error.status))


def _json(body: Json, status: int = HTTPStatus.OK, headers: dict[str, str] | None = None) -> Response:
    """A JSON response in ASCII, since a message may quote a client's lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(body), status, headers, "application/json")
