"""The part of Google Cloud Storage's JSON API that gcsfs uses, in memory.

The emulator on PyPI ignores `ifGenerationMatch`, which claiming an attempt rests on.
"""

import itertools
import json
import threading
from urllib.parse import parse_qsl, unquote, urlsplit


def reply(status, content):
    return status, json.dumps(content).encode()


def error(status, message):
    return reply(status, {"error": {"code": status, "message": message}})


class Gcs:
    """A `Proxy`'s rule that answers for one bucket."""

    def __init__(self, bucket):
        self._bucket = bucket
        self._objects = {}
        self._uploads = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def __call__(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query))
        bucket, *below = map(unquote, url.path.partition("/v1/b/")[2].split("/"))
        with self._lock:
            if bucket != self._bucket:
                return error(404, "The specified bucket does not exist.")
            if url.path.startswith("/upload/"):
                return self._upload(request, query)
            if len(below) < 2:
                return self._list(query) if below else reply(200, {"name": bucket})
            name = below[1]
            if name not in self._objects:
                return error(404, f"No such object: {bucket}/{name}")
            if "rewriteTo" in below:
                self._store(below[-1], self._objects[name][0], query)
                return reply(200, {"done": True})
            if request.command == "DELETE":
                del self._objects[name]
                return 204, b""
            return self._download(request, name) if query.get("alt") == "media" else reply(200, self._describe(name))

    def _describe(self, name):
        content, generation = self._objects[name]
        facts = {"size": str(len(content)), "generation": generation, "etag": generation}
        return {"bucket": self._bucket, "name": name, **facts}

    def _list(self, query):
        prefix = query.get("prefix", "")
        items = []
        folders = set()
        for name in sorted(name for name in self._objects if name.startswith(prefix)):
            child, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                folders.add(f"{prefix}{child}/")
            else:
                items.append(self._describe(name))
        return reply(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def _download(self, request, name):
        content = self._objects[name][0]
        if "Range" not in request.headers:
            return 200, content
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return 206, content[first : last + 1]

    def _upload(self, request, query):
        if query.get("uploadType") == "multipart":
            boundary = request.headers.get_param("boundary").encode()
            parts = request.body.split(b"--" + boundary)[1:3]
            metadata, content = (part.partition(b"\n\n")[2].removesuffix(b"\n") for part in parts)
            return self._store(json.loads(metadata)["name"], content, query)
        if "upload_id" not in query:
            number = str(next(self._numbers))
            self._uploads[number] = json.loads(request.body)["name"], bytearray()
            return 200, b"", ("Location", f"http://{request.headers['Host']}{request.path}&upload_id={number}")
        name, content = self._uploads[query["upload_id"]]
        content += request.body
        if len(content) < int(request.headers["Content-Range"].rpartition("/")[2]):
            return 308, b"", ("Range", f"bytes=0-{len(content) - 1}")
        return self._store(name, bytes(content), query)

    def _store(self, name, content, query):
        if query.get("ifGenerationMatch") == "0" and name in self._objects:
            return error(412, "At least one of the pre-conditions you specified did not hold.")
        self._objects[name] = content, str(next(self._numbers))
        return reply(200, self._describe(name))
