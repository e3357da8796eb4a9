"""Middleware for the suite's moto server that imitates the restrictions and faults of real S3 stores, per bucket.

    from tests.support.strict_s3 import strict as strict

    def test_it(strict):
        strict.enforce(equal_parts=True, only_prefix=True)
        strict.break_transfers("PUT", r"\\.distcp", times=30)
        run(f"{strict.url}/out")  # in this process or a child: the server is the one at AWS_ENDPOINT_URL
        assert strict.refused("broken")

`strict.url` is a prefix in the bucket. The clients repeat a broken request by themselves, botocore 5 times and s3fs 5
times that, so a fault that is meant to reach our code quickly should have a `status`, such as 400.
"""

import io
import json
import os
import re
import secrets
import socket
import threading
import time
import urllib.request
from collections import defaultdict
from urllib.parse import parse_qs

import pytest

from tests.support.s3 import WEED

_CONTROL = "/_strict/"
_PREFIX = "team"


class StrictBucket:
    """A test's own bucket, with methods that set the server's rules for it."""

    def __init__(self):
        self.name = f"strict-{secrets.token_hex(6)}"
        self.url = f"s3://{self.name}/{_PREFIX}"

    def enforce(self, *, equal_parts=False, only_prefix=False, read_only=False, if_none_match="honoured"):
        """Replace the rules.

        equal_parts: as Cloudflare R2, refuse to complete an upload whose parts, but for a smaller last, differ in size.
        only_prefix: as an IAM policy for the objects below `url`, with ListBucket for that prefix alone. HeadBucket,
            GetBucketLocation, CreateBucket and ListBuckets are denied.
        read_only: deny all but GET and HEAD.
        if_none_match: "honoured", "ignored", or "unimplemented", which answers 501.
        """
        assert if_none_match in ("honoured", "ignored", "unimplemented")
        self._ask(equal_parts=equal_parts, only_prefix=only_prefix, read_only=read_only, if_none_match=if_none_match)

    def break_transfers(self, method, pattern="", *, times=None, seconds=None, after=0, status=None):
        """Break the requests for keys that match, once `after` of them have passed, until `mend`.

        Or only `times` of them, or for `seconds` from the first. The connection drops halfway through the body; with
        `status`, that error is the answer instead.
        """
        fault = {"method": method, "pattern": pattern, "times": times, "seconds": seconds}
        self._ask(fault=fault | {"after": after, "status": status})

    def mend(self):
        """Stop breaking transfers."""
        self._ask(fault=None)

    def refused(self, why=None):
        """Return the refused requests as "METHOD key".

        `why` filters them: "denied", "unequal parts", "unimplemented" or "broken".
        """
        return [request for reason, request in self._ask()["refused"] if why in (None, reason)]

    def requests(self):
        """Return the recorded requests as "METHOD key", and clear the record. A listing has no key."""
        return self._ask(recording=True)["requests"]

    def _ask(self, **rules):
        url = f"{os.environ['AWS_ENDPOINT_URL']}{_CONTROL}{self.name}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            url, json.dumps(rules).encode()
        ) as reply:
            return json.load(reply)


@pytest.fixture
def strict(s3_relay):
    """A new bucket, with no rules yet."""
    import fsspec

    if WEED:
        pytest.skip("the rules are part of the moto server")
    bucket = StrictBucket()
    fsspec.filesystem("s3", skip_instance_cache=True).call_s3("create_bucket", Bucket=bucket.name)
    yield bucket
    s3_relay.cut(0)
    bucket.enforce()
    bucket.mend()


class StrictLayer:
    """The server's side, as WSGI middleware."""

    def __init__(self, application):
        self._application = application
        self._lock = threading.Lock()
        self._rules = defaultdict(dict)
        self._refused = defaultdict(list)
        self._parts = defaultdict(dict)
        self._requests = defaultdict(list)

    def __call__(self, environ, respond):
        path = environ["PATH_INFO"]
        method = environ["REQUEST_METHOD"]
        if path.startswith(_CONTROL):
            bucket = path.removeprefix(_CONTROL)
            self._rules[bucket] |= json.loads(_body(environ))
            answer = {"refused": self._refused[bucket], "requests": self._requests.pop(bucket, [])}
            return _reply(respond, 200, json.dumps(answer))
        bucket, _, key = path.lstrip("/").partition("/")
        if not bucket and any(rules.get("only_prefix") for rules in self._rules.values()):
            return _error(respond, 403, "AccessDenied")
        if not (rules := self._rules.get(bucket)):
            return self._application(environ, respond)
        query = {name: each[0] for name, each in parse_qs(environ["QUERY_STRING"], keep_blank_values=True).items()}
        body = _body(environ)
        self._requests[bucket].append(f"{method} {key}")

        def refuse(why, status, code, message=""):
            self._refused[bucket].append((why, f"{method} {key}"))
            answer = _error(respond, status, code, message)
            return [] if method == "HEAD" else answer

        if _is_denied(rules, method, key, query, body):
            return refuse("denied", 403, "AccessDenied", "Access Denied")
        if "HTTP_IF_NONE_MATCH" in environ and method in ("PUT", "POST"):
            if rules.get("if_none_match") == "unimplemented":
                message = "A header you provided implies functionality that is not implemented"
                return refuse("unimplemented", 501, "NotImplemented", message)
            if rules.get("if_none_match") == "ignored":
                del environ["HTTP_IF_NONE_MATCH"]
        if (fault := rules.get("fault")) and self._strikes(fault, method, key):
            if fault["status"]:
                return refuse("broken", fault["status"], "AccessDenied" if fault["status"] == 403 else "Broken")
            self._refused[bucket].append(("broken", f"{method} {key}"))
            return self._dropped(environ, respond)
        if "partNumber" in query and method == "PUT":
            size = int(environ.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH", len(body)))
            self._parts[query["uploadId"]][int(query["partNumber"])] = size
        if "uploadId" in query and method == "POST" and rules.get("equal_parts"):
            sizes = [size for _, size in sorted(self._parts[query["uploadId"]].items())]
            if len(set(sizes[:-1])) > 1 or sizes[-1:] > sizes[:1]:
                return refuse("unequal parts", 400, "InvalidPart", "All non-trailing parts must have the same length.")
        return self._application(environ, respond)

    def _strikes(self, fault, method, key):
        """Count this request, and return whether the configured fault applies to it."""
        if method != fault["method"] or not re.search(fault["pattern"], key):
            return False
        with self._lock:
            fault["seen"] = fault.get("seen", 0) + 1
            if (struck := fault["seen"] - fault["after"]) <= 0:
                return False
            lasted = time.monotonic() - fault.setdefault("since", time.monotonic())
        return struck <= (fault["times"] or struck) and lasted <= (fault["seconds"] or lasted)

    def _dropped(self, environ, respond):
        """A download gets half of its body. Any other request is not carried out, and gets no answer."""
        if environ["REQUEST_METHOD"] == "GET":
            data = b"".join(self._application(environ, respond))
            yield data[: len(data) // 2]
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError


def _is_denied(rules, method, key, query, body):
    if rules.get("read_only") and method not in ("GET", "HEAD"):
        return True
    if not rules.get("only_prefix"):
        return False
    if key:
        keys = [key]
    elif method == "POST" and "delete" in query:
        keys = re.findall(r"<Key>(.*?)</Key>", body.decode())
    else:
        keys = [query.get("prefix", "") if method == "GET" else ""]
    return not all(each.startswith(f"{_PREFIX}/") for each in keys)


def _body(environ):
    """Read the request's body, and put it back so that the application can read it too."""
    stream = environ["wsgi.input"]
    data = (
        stream.read() if environ.get("wsgi.input_terminated") else stream.read(int(environ.get("CONTENT_LENGTH") or 0))
    )
    environ["wsgi.input"] = io.BytesIO(data)
    return data


def _error(respond, status, code, message=""):
    return _reply(respond, status, f"<Error><Code>{code}</Code><Message>{message or code}</Message></Error>")


def _reply(respond, status, text):
    respond(f"{status} -", [("Content-Length", str(len(text.encode())))])
    return [text.encode()]
