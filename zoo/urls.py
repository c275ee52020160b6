"""Clients for URLs, and their errors. A URL may hold a signature, which no message may repeat."""

import ipaddress
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from zoo.plugins.errors import CheckError, InputError, ZooError, first_line, is_out_of_room, require_extra
from zoo.plugins.redaction import redacted_text, shown

if TYPE_CHECKING:
    import ssl

    import httpx

TIMEOUT_SECONDS = 60
CHUNK = 1 << 20
SHORTEST_SECRET = 6
"""A shorter value in a query is a setting, such as `v=1`, whose text may stand anywhere in a message."""

_is_our_request = ContextVar("is_our_request", default=False)
logging.getLogger("httpx").addFilter(lambda _: not _is_our_request.get())  # it logs each URL whole


class TransferError(CheckError):
    """A failure that another attempt might not meet."""


def is_url(text: str) -> bool:
    return "://" in text


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def without_secrets_of(url: str, text: str) -> str:
    """Another program's text, without whatever it quotes of this URL's query or password."""
    query = url.partition("#")[0].partition("?")[2]
    values = [part.partition("=")[2] or part for part in query.split("&")]
    secrets = [value for value in values if len(value) >= SHORTEST_SECRET]
    secrets += re.findall(r"://[^/:]*:([^/]+)@", url)
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        text = text.replace(secret, "...")
    return redacted_text(text)


@cache
def _system_certificates() -> "ssl.SSLContext":
    import ssl

    return ssl.create_default_context()


@contextmanager
def web_client(**options: Any) -> Iterator["httpx.Client"]:
    """An httpx client that logs no URL, asks for bytes as they are stored, and trusts the system's certificates."""
    import httpx

    headers = {"User-Agent": "decider-zoo", "Accept-Encoding": "identity"}
    options = {"timeout": TIMEOUT_SECONDS, "verify": _system_certificates(), "headers": headers, **options}
    token = _is_our_request.set(True)
    try:
        with httpx.Client(**options) as client:
            yield client
    finally:
        _is_our_request.reset(token)


def check_status(response: "httpx.Response", url: str) -> None:
    """Raise unless a streamed response is a success. Of a store's explanation, which quotes the URL, a code is kept."""
    if response.is_success:
        return
    status, code = response.status_code, re.search(rb"<Code>(\w+)</Code>", next(response.iter_raw(4096), b""))
    detail = f" ({code[1].decode()})" if code else ""
    hint = "; a signed URL may have expired, or be for another method" if status == 403 else ""
    is_passing = status >= 500 or status in (408, 429)
    raise (TransferError if is_passing else InputError)(
        f"{shown(url)}: the server answered {status}{detail}{hint}"
    )


@contextmanager
def talking_to(url: str) -> Iterator[None]:
    """Turn whatever a client library raises into one line. The cause is dropped, since it may quote the URL."""
    try:
        yield
    except ZooError:
        raise
    except Exception as error:
        from httpx import InvalidURL, TooManyRedirects, UnsupportedProtocol

        if is_out_of_room(error):
            raise
        text = re.sub(r"\?.*", "", without_secrets_of(url, first_line(error)))
        if isinstance(error, FileNotFoundError):
            text = "no such file or folder"
        is_input = isinstance(error, ValueError | ImportError | FileNotFoundError | PermissionError)
        is_input |= isinstance(error, InvalidURL | TooManyRedirects | UnsupportedProtocol)
        if type(error).__name__ == "NoCredentialsError":  # botocore's, which s3fs passes on as it is
            text, is_input = "no credentials; set AWS_PROFILE or AWS_ACCESS_KEY_ID, or use a signed URL", True
        raise (InputError if is_input else TransferError)(f"{shown(url)}: {text}") from None


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, with nothing remembered from earlier calls, and the path in it."""
    fsspec = require_extra("fsspec", shown(url), "share")
    if url.startswith("s3://"):
        require_extra("s3fs", shown(url), "share")
    with talking_to(url):
        return fsspec.url_to_fs(url, skip_instance_cache=True)


def is_loopback(host: str) -> bool:
    """Whether a host is this machine. No name is looked up, since one could resolve anywhere."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def read_key(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"the key in {variable} must be printable ASCII, without spaces")
    return key or None
