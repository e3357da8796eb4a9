"""Helpers for curation tests: footage with known cuts, edits to the clip table, and a fake captioning endpoint."""

import base64
import csv
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image

from fastvideo_core import curate_clips
from tests.support.media import write_video

FPS = 16


def shot(seed, count=24, height=64, width=96, speed=1):
    """Return the frames of a camera pan over a random landscape, with large shapes and fine grain."""
    random = np.random.default_rng(seed)
    wide = width + count * speed

    def layer(cell):
        cells = random.integers(0, 256, (height // cell + 2, wide // cell + 2, 3), np.uint8)
        size = (cells.shape[1] * cell, cells.shape[0] * cell)
        return np.asarray(Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC))[:height, :wide]

    landscape = (0.8 * layer(24) + 0.2 * layer(3)).astype(np.uint8)
    return np.stack([landscape[:, at * speed : at * speed + width] for at in range(count)])


def film(path, *shots, fps=FPS, **options):
    """Write a video of the shots, joined by hard cuts."""
    return write_video(path, np.concatenate(shots), fps, **options)


def blend(first, second):
    """Return a dissolve from one shot into another of the same length."""
    share = (np.arange(1, len(first) + 1) / (len(first) + 1))[:, None, None, None]
    return (first * (1 - share) + second * share).astype(np.uint8)


def curate(source, output, **options):
    return curate_clips({"input": source, "output_dir": output, "retries": 0} | options)


def rows_of(output):
    """Return the rows of a curation folder's clips.csv."""
    return list(csv.DictReader(io.StringIO(Path(output, "clips.csv").read_text("utf-8-sig"))))


def ranges_of(output, fps=FPS):
    """Return the start and end of each clip in clips.csv, as frame numbers."""
    return [(round(float(row["start"]) * fps), round(float(row["end"]) * fps)) for row in rows_of(output)]


def save(output, rows, encoding="utf-8", delimiter=","):
    """Overwrite clips.csv with these rows, as a spreadsheet program would."""
    with Path(output, "clips.csv").open("w", encoding=encoding, errors="replace", newline="") as stream:
        writer = csv.DictWriter(stream, list(dict.fromkeys(name for row in rows for name in row)), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def edit(output, number, **cells):
    """Change cells in one row of clips.csv."""
    rows = rows_of(output)
    rows[number] |= cells
    save(output, rows)


class _ChatHandler(BaseHTTPRequestHandler):
    """OpenAI's chat completions, as far as vLLM documents them."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send(200 if self.path == "/v1/models" else 404, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        parts = request["messages"][0]["content"]
        urls = [each["image_url"]["url"] for each in parts if each["type"] == "image_url"]
        frames = [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split("base64,")[1])))) for url in urls]
        for name in self.server.unsupported:
            if name in request:
                error = {"message": f"Unsupported parameter: '{name}' is not supported with this model.", "param": name}
                return self.send(400, {"error": error})
        self.server.asked.append(
            request | {"frames": frames, "key": self.headers["Authorization"], "text": parts[-1]["text"]}
        )
        if isinstance(answer := self.server.answer(frames), int):
            return self.send(answer, {"error": {"message": f"no, {self.headers['Authorization']}"}})
        choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
        self.send(200, {"choices": [choice | answer if isinstance(answer, dict) else choice]})

    def send(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@contextmanager
def endpoint(answer=lambda frames: f"a view of level {frames[0].mean():.0f}"):
    """Serve a fake captioning API that records its requests in `server.asked`.

    `answer` gets the frames, and returns a caption, the fields of a whole choice, or an HTTP status.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _ChatHandler) as server:
        server.answer = answer
        server.asked = []
        server.models = ["seer"]
        server.unsupported = []  # parameters, which it refuses as OpenAI's reasoning models do
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
