"""moto's server, behind the rules of `strict_s3`.

Its conditional create is made atomic like S3's: moto's own checks and then writes, so two racing creates may win.
"""

import threading

from moto import server
from moto.s3.responses import S3Response

from tests.support.strict_s3 import StrictLayer

_lock = threading.Lock()
_put_object = S3Response.put_object
_run_simple = server.run_simple


def put_object(response):
    with _lock:
        return _put_object(response)


def run_simple(host, port, application, **options):
    _run_simple(host, port, StrictLayer(application), **options)


if __name__ == "__main__":
    S3Response.put_object = put_object
    server.run_simple = run_simple
    server.main()
