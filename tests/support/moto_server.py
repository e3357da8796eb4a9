"""moto's server, with S3's atomic conditional create: its own checks and then writes, so two racing creates may win."""

import threading

from moto.s3.responses import S3Response
from moto.server import main

_lock, _put_object = threading.Lock(), S3Response.put_object


def put_object(response):
    with _lock:
        return _put_object(response)


if __name__ == "__main__":
    S3Response.put_object = put_object
    main()
