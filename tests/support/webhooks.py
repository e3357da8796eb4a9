"""A webhook on loopback that keeps the messages sent to it."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def webhook_receiver():
    """Yield a server with its `port`, its `messages`, and the HTTP `status` that it answers with."""
    with HTTPServer(("127.0.0.1", 0), _Handler) as receiver:
        receiver.port = receiver.server_port
        receiver.messages = []
        receiver.status = 200
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        yield receiver
        receiver.shutdown()


def create_webhook_block(server, name, port):
    """Create the Prefect block custom-webhook/NAME, which sends a notification's body as `text`."""
    kind = server.request("/block_types/slug/custom-webhook")["id"]
    schema = server.request("/block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}})[0]
    data = {"name": name, "url": f"http://127.0.0.1:{port}", "json_data": {"text": "{{body}}"}}
    block = {"name": name, "data": data, "block_type_id": kind, "block_schema_id": schema["id"]}
    server.request("/block_documents/", block)
