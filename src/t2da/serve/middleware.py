"""The interface, Host, Origin, token and body size checks that precede every route and WebSocket."""

from secrets import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.status import WS_1009_MESSAGE_TOO_BIG
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from t2da.serve.errors import make_error_response
from t2da.serve.settings import Access

TOKEN_SCHEMES = ("bearer", "api-key")  # openpi's client sends the second
RESPONSE_HEADERS = {
    # No inline script runs, and nothing is fetched from elsewhere.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; media-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access, max_body_bytes: int) -> None:
        self.app, self.access, self.max_body_bytes = app, access, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await self._handle_websocket(scope, receive, send)
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        body_bytes = 0

        async def receive_and_count() -> Message:  # a chunked body declares no length
            nonlocal body_bytes
            message = await receive()
            body_bytes += len(message.get("body", b""))
            self._check_size(body_bytes)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(RESPONSE_HEADERS)
            await send(message)

        try:
            self._check_request(scope)
        except HTTPException as error:
            return await make_error_response(error)(scope, receive, send_with_headers)
        return await self.app(scope, receive_and_count, send_with_headers)

    async def _handle_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_and_check() -> Message:
            message = await receive()
            try:
                self._check_size(len(message.get("bytes") or message.get("text") or b""))
            except HTTPException as error:
                await send(
                    {"type": "websocket.close", "code": WS_1009_MESSAGE_TOO_BIG, "reason": error.detail}
                )
                return {"type": "websocket.disconnect", "code": WS_1009_MESSAGE_TOO_BIG}
            return message

        try:
            self._check_request(scope)
        except HTTPException as error:
            return await WebSocket(scope, receive, send).send_denial_response(make_error_response(error))
        return await self.app(scope, receive_and_check, send)

    def _check_request(self, scope: Scope) -> None:
        headers, path, (address, _) = Headers(scope=scope), scope["path"], scope.get("server") or ("", 0)
        if not self.access.is_allowed_interface(address):
            raise HTTPException(403, f"The address {address} is not loopback, so Access needs a token.")
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self.access.is_allowed_host(_parse_hostname(host)):
            raise HTTPException(400, f"The Host {host!r} is not allowed. See --allow-host.")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, f"Cross-origin requests are not allowed: the Origin is {origin!r}.")
        # Static files reveal nothing about the agent, and a browser cannot send a token for them.
        is_static = scope["type"] == "http" and (path == "/" or path.startswith("/page/"))
        if self.access.token and not is_static:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_equal = compare_digest(token.encode(), self.access.token.encode())
            if scheme.lower() not in TOKEN_SCHEMES or not is_equal:
                detail = "Missing or wrong token. Send the header `Authorization: Bearer TOKEN`."
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if (length := headers.get("content-length", "")).isdecimal():
            self._check_size(int(length))

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise HTTPException(413, f"The body is too large: the limit is {self.max_body_bytes:,} bytes.")


def _parse_hostname(host: str) -> str:
    try:
        return "" if set(host) & set("@/?#") else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
