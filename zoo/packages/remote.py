"""A file somewhere else, read from any offset."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO, NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from zoo.urls import TIMEOUT_SECONDS, talking_to


class Opened(NamedTuple):
    stream: BinaryIO
    start: int
    """Where the stream begins: a server may ignore the offset that was asked for."""
    size: int | None


class Remote(ABC):
    def __init__(self, url: str) -> None:
        self.url = url

    @abstractmethod
    def version(self) -> str:
        """Changes whenever the contents do."""

    @abstractmethod
    def open(self, offset: int = 0) -> AbstractContextManager[Opened]: ...


class WebFile(Remote):
    """Only GET is used, because a signature covers one method."""

    def version(self) -> str:
        with talking_to(self.url), self._get(0) as response:
            headers = response.headers
        # A date counts whole seconds, so a file that changed in this one could change again unseen.
        changed = headers["Last-Modified"] != headers["Date"] and headers["Last-Modified"]
        return f"{headers['ETag'] or changed or uuid.uuid4().hex} {headers['Content-Length']}"

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Opened]:
        with talking_to(self.url), self._get(offset) as response:
            start, length = offset if response.status == 206 else 0, response.headers["Content-Length"]
            yield Opened(response, start, start + int(length) if length else None)

    def _get(self, offset: int) -> Any:
        request = Request(self.url, headers={"Range": f"bytes={offset}-"} if offset else {})
        try:
            return urlopen(request, timeout=TIMEOUT_SECONDS)
        except HTTPError as error:
            if error.code != 416 or not offset:
                raise
            error.close()
        return self._get(0)


class StoredFile(Remote):
    """A file in an fsspec file system."""

    def __init__(self, url: str, store: Any, path: str) -> None:
        super().__init__(url)
        self.store, self.path = store, path

    def version(self) -> str:
        with talking_to(self.url):
            return str(self.store.ukey(self.path))

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Opened]:
        with talking_to(self.url), self.store.open(self.path, "rb") as stream:
            stream.seek(offset)
            yield Opened(stream, offset, self.store.size(self.path))
