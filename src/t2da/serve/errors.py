"""Error responses: JSON objects whose `detail` names the cause. No traceback reaches a client."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from t2da.errors import RefusedInstruction, UserError

MAX_DETAIL_LENGTH = 2000
STATUS_DESCRIPTIONS = {
    400: "The Host is unknown, or the body cannot be parsed.",
    401: "The token is missing or wrong.",
    403: "The request is cross-origin, or arrived beyond loopback at a server with no token.",
    404: "The episode is unknown, deleted or expired.",
    408: "The request was not received within `read_seconds`.",
    409: "The episode is processing another request.",
    413: "The body is too large.",
    422: "A value is invalid, or the instruction is refused.",
    429: "A limit is reached. Retry later.",
}


class Problem(BaseModel):
    detail: str
    refusal: str | None = Field(None, description="Why the instruction was refused.")
    nearest: list[str] | None = Field(None, description="The training instructions nearest to a refused one.")


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": text} for status, text in STATUS_DESCRIPTIONS.items()
}


def make_limit_error(resource: str, limit: int) -> HTTPException:
    return HTTPException(429, f"Too many {resource}: the limit is {limit:,}.", {"Retry-After": "1"})


def describe_error(error: Exception) -> tuple[int, Problem]:
    """The HTTP status, and what a client may see of `error`."""
    status, fields = 422, dict[str, Any]()
    match error:
        case HTTPException():
            status, detail = error.status_code, error.detail
        case RequestValidationError():
            detail = _format_validation_error(error)
        case RefusedInstruction():
            detail = f"Refused: {error.reason}{'' if error.reason.endswith('?') else '.'}"
            fields = {"refusal": error.reason, "nearest": error.nearest}
        case UserError():
            detail = str(error)
        case _:  # Starlette re-raises it, so the traceback is logged
            status, detail = 500, "Internal server error. See the server's log."
    # `detail` may quote the request, whose JSON can contain a lone surrogate.
    detail = detail[:MAX_DETAIL_LENGTH].encode(errors="backslashreplace").decode()
    return status, Problem(detail=detail, **fields)


def make_error_response(error: Exception) -> Response:
    status, problem = describe_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(problem.model_dump_json(exclude_none=True), status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    async def handle_error(_: Request, error: Exception) -> Response:
        return make_error_response(error)

    for error_class in (HTTPException, RequestValidationError, UserError, Exception):
        app.add_exception_handler(error_class, handle_error)


def _format_validation_error(error: RequestValidationError) -> str:
    if isinstance(error.body, bytes):
        return "The body must be JSON, sent with `Content-Type: application/json`."
    # Each member of a union reports an error. The deepest is from the member that the client meant.
    deepest = max(error.errors(), key=lambda entry: len(entry["loc"]))
    if deepest["type"] == "json_invalid":
        return f"The body is not valid JSON: {deepest['ctx']['error']}."
    path = [str(key) for key in deepest["loc"][1:] if "[" not in str(key) and key != "float"]
    return f"{'.'.join(path) or deepest['loc'][0]}: {deepest['msg']}."
