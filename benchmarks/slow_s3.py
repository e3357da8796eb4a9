"""A minimal in-memory S3 server that counts and delays requests, and uses little CPU itself."""

import asyncio
import bisect
import hashlib
import json
import os
import socket
import subprocess
import sys
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from aiohttp import web

BUCKET = "bench"
_PAGE = 1000


class _Store:
    def __init__(self) -> None:
        self.objects: dict[str, tuple[bytes, str]] = {}
        self.keys: list[str] = []
        self.delay = 0.0
        self.counts = Counter[str]()

    def put(self, key: str, data: bytes) -> None:
        if key not in self.objects:
            bisect.insort(self.keys, key)
        self.objects[key] = data, hashlib.md5(data).hexdigest()

    async def control(self, request: web.Request) -> web.Response:
        asked = await request.json()
        counts = dict(self.counts)
        self.delay = asked.get("delay", self.delay)
        self.counts = Counter()
        if folder := asked.get("folder"):
            clip = bytes.fromhex(asked["clip"])
            stored = clip, hashlib.md5(clip).hexdigest()
            for number in range(*asked["numbers"]):
                caption = f"a red disc moves left over blue and white dots, and a cyan one moves up {number}".encode()
                self.objects[f"{folder}/{number:07d}.mp4"] = stored
                self.objects[f"{folder}/{number:07d}.txt"] = caption, hashlib.md5(caption).hexdigest()
            self.keys = sorted(self.objects)
        return web.json_response(counts)

    async def answer(self, request: web.Request) -> web.Response:
        key = request.match_info["key"].lstrip("/")
        method = request.method
        self.counts[method if key else "LIST"] += 1
        await asyncio.sleep(self.delay)
        if not key:
            return web.Response(text=self.page(request.query), content_type="application/xml")
        if method == "PUT":
            if "If-None-Match" in request.headers and key in self.objects:
                return _error(412, "PreconditionFailed")
            source = unquote(request.headers.get("x-amz-copy-source", "")).lstrip("/").removeprefix(f"{BUCKET}/")
            self.put(key, self.objects[source][0] if source else await request.read())
            self.counts["metadata bytes"] += len(self.objects[key][0]) * ("/notes/" in key or "/manifests/" in key)
            return web.Response(text="<CopyObjectResult/>" if source else "", headers={"ETag": self.objects[key][1]})
        if method == "DELETE":
            if self.objects.pop(key, None):
                del self.keys[bisect.bisect_left(self.keys, key)]
            return web.Response(status=204)
        if key not in self.objects:
            return _error(404, "NoSuchKey")
        data, tag = self.objects[key]
        headers = {"ETag": f'"{tag}"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        return web.Response(
            body=data[request.http_range], status=206 if "Range" in request.headers else 200, headers=headers
        )

    def page(self, query: Any) -> str:
        prefix = query.get("prefix", "")
        delimiter = query.get("delimiter")
        entries = list[str]()
        at = int(query.get("continuation-token") or bisect.bisect_left(self.keys, prefix))
        max_keys = int(query.get("max-keys", _PAGE))
        while (has_more := at < len(self.keys) and self.keys[at].startswith(prefix)) and len(entries) < max_keys:
            key = self.keys[at]
            if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
                entries.append(f"<CommonPrefixes><Prefix>{quote(key[: cut + 1])}</Prefix></CommonPrefixes>")
                at = bisect.bisect_left(self.keys, key[:cut] + chr(ord(delimiter) + 1))
                continue
            data, tag = self.objects[key]
            entries.append(
                f"<Contents><Key>{quote(key)}</Key><LastModified>2024-01-01T00:00:00.000Z</LastModified>"
                f"<ETag>&quot;{tag}&quot;</ETag><Size>{len(data)}</Size><StorageClass>STANDARD</StorageClass></Contents>"
            )
            at += 1
        rest = f"<IsTruncated>{str(has_more).lower()}</IsTruncated><KeyCount>{len(entries)}</KeyCount>"
        rest += f"<NextContinuationToken>{at}</NextContinuationToken>" * has_more + "<EncodingType>url</EncodingType>"
        return f'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{rest}{"".join(entries)}</ListBucketResult>'


def _error(status: int, code: str) -> web.Response:
    return web.Response(status=status, text=f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")


def control(**asked: object) -> dict[str, int]:
    """Set the `delay`, or fill a `folder` with a `clip` under some `numbers`. Return the counts since the last call."""
    request = urllib.request.Request(f"{os.environ['AWS_ENDPOINT_URL']}/control", json.dumps(asked).encode())
    with urllib.request.urlopen(request) as response:
        counts: dict[str, int] = json.load(response)
    return counts


@contextmanager
def slow_s3() -> Iterator[None]:
    """Run the server, and point this process and its children at it."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        keys = {"AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "bench", "AWS_DEFAULT_REGION": "us-east-1"}
        os.environ.update(keys, AWS_ENDPOINT_URL=f"http://127.0.0.1:{listener.getsockname()[1]}")
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")
        server = subprocess.Popen([sys.executable, __file__, str(listener.fileno())], pass_fds=[listener.fileno()])
        try:
            yield
        finally:
            server.kill()
            server.wait()


if __name__ == "__main__":
    store = _Store()
    app = web.Application(client_max_size=1 << 30)
    app.add_routes([web.post("/control", store.control), web.route("*", f"/{BUCKET}{{key:.*}}", store.answer)])
    web.run_app(app, sock=socket.socket(fileno=int(sys.argv[1])), print=None, access_log=None, backlog=1024)
