"""What the API's handlers share: parsing requests, and creating responses."""

import msgspec
from aiohttp import web

from trackcore.errors import InvalidInputError

MAX_UPLOAD_BYTES = 16 << 20
_MAX_JSON_BYTES = 1 << 20


def parse_query[T](request: web.Request, query_type: type[T]) -> T:
    """Raises InvalidInputError if the query string does not fit `query_type`."""
    try:
        return msgspec.convert(dict(request.query), query_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInputError(f"invalid query: {error}") from error


async def read_body(request: web.Request, max_bytes: int) -> bytes:
    """Answers 413 as soon as the body is known to exceed `max_bytes`."""
    body = bytearray()
    while max(len(body), request.content_length or 0) <= max_bytes:
        if not (chunk := await request.content.readany()):
            return bytes(body)
        body += chunk
    raise web.HTTPRequestEntityTooLarge(max_bytes, 0, text=f"the upload exceeds the limit of {max_bytes >> 20} MB")


async def parse_body[T](request: web.Request, body_type: type[T]) -> T:
    """Raises InvalidInputError if the body is not JSON that fits `body_type`."""
    try:
        return msgspec.json.decode(await read_body(request, _MAX_JSON_BYTES), type=body_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInputError(f"invalid request body: {error}") from error


def create_json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
