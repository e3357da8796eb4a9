"""Tests of `generate_from_prompts`: output files, reuse of existing videos and invalid requests."""

import json
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from fastvideo_core import generate_from_prompts
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.evaluation.generation import plan_generation
from fastvideo_core.files.cache import Cache
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.wan.encoders import Umt5Encoder
from fastvideo_core.sampling.case_planner import CasePlanner, planned_like
from fastvideo_core.sampling.video_worker import VideoWorker
from tests.support.loras import SIZE
from tests.support.web import serve


def generate(output, **options):
    return generate_from_prompts({"model_path": "tiny", "output_dir": output} | SIZE | options).videos


def test_videos_are_playable_and_reproducible_from_their_settings_files(tmp_path):
    (tmp_path / "p.txt").write_text("a red disc, text, and a logo\r\n\r\n../猫 <b>\r\n", encoding="utf-8-sig")
    videos = generate(tmp_path / "out", prompt="[a] disc", prompt_file=tmp_path / "p.txt", num_videos=2, seed=5)
    prompts = ["[a] disc", "a red disc, text, and a logo", "../猫 <b>"]
    assert [(each.prompt, each.seed) for each in videos] == [(prompt, seed) for prompt in prompts for seed in (5, 6)]
    assert {str(path) for path in (tmp_path / "out").iterdir()} == {
        name for each in videos for name in (each.video, each.settings)
    } | {str(tmp_path / "out/.fvflow-videos")}
    assert len({Path(each.video).read_bytes() for each in videos}) == 6

    # The video has a widely playable codec and the requested size.
    with av.open(videos[-1].video) as container:
        stream = container.streams.video[0]
        assert stream.codec.name == "h264"
        assert stream.pix_fmt == "yuv420p"
        assert stream.width == 48
        assert stream.height == 32
        assert stream.frames == 5

    # Its settings file reproduces it byte for byte.
    (reproduced,) = generate_from_prompts(
        json.loads(Path(videos[-1].settings).read_text()) | {"output_dir": tmp_path}
    ).videos
    assert Path(reproduced.video).read_bytes() == Path(videos[-1].video).read_bytes()


def test_existing_video_is_reused_and_different_settings_get_a_new_file(output):
    (first,) = generate(output, prompt="a disc")
    assert [(each.video == first.video, each.reused) for each in generate(output, prompt="a disc", num_videos=2)] == [
        (True, True),
        (False, False),
    ]
    assert generate(output, prompt="a disc", guidance_scale=2)[0].video != first.video


def test_input_image_determines_the_video_content_and_aspect_ratio(tmp_path):
    sized = {"model_path": "tiny-i2v", "prompt": "a disc", "num_frames": 1, "num_inference_steps": 1}
    Image.fromarray(np.full((200, 100, 3), 200, np.uint8)).save(picture := tmp_path / "a.png")
    (first,) = generate(tmp_path, **sized, image=picture)
    Image.fromarray(np.full((200, 100, 3), 20, np.uint8)).save(picture)
    (second,) = generate(tmp_path, **sized, image=picture)
    assert Path(first.video).read_bytes() != Path(second.video).read_bytes()
    plan = plan_generation(GenerationSettings.parse(sized | {"image": picture, "output_dir": tmp_path}))
    assert plan.requests[0].case.window.height == 96
    assert plan.requests[0].case.window.width == 48  # about the area of 64x64


def test_tiny_model_is_planned_at_the_size_of_the_export_that_it_is_compared_with():
    tiny = open_model("tiny", Cache())
    export = replace(tiny, metadata=tiny.metadata.replace(base_model="/runs/earlier/export"))
    settings = GenerationSettings.parse({"model_path": "tiny", "prompt": "a disc", "output_dir": "/nowhere"})
    row = ValidationRow("row 1", "a disc")
    sizes = {CasePlanner(settings, model).case(0, row).window for model in (export, planned_like(tiny, export, None))}
    assert len(sizes) == 1


def test_tiny_model_samples_at_the_size_that_it_was_trained_at(tmp_path):
    settings = GenerationSettings.parse({"model_path": "tiny", "prompt": "a disc", "output_dir": tmp_path})
    window = plan_generation(settings).requests[0].case.window
    assert (window.width, window.height, window.frames) == (64, 64, 21)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give --prompt or --prompt-file"),
        ({"prompt": " "}, "it is empty"),
        ({"prompt": "a", "image": "a.png"}, "from text alone"),
        ({"prompt": "a", "model_path": "tiny-i2v"}, "Give --image"),
        ({"prompt": "a", "model_path": "tiny-i2v", "image": "absent.png"}, "does not exist"),
        ({"prompt": "a", "num_frames": 4}, "Use 1 or 5"),
    ],
)
def test_invalid_request_is_refused_before_creating_the_output_folder(tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        generate(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_videos": 10**9}, "num_videos"),
        ({"num_videos": 10_000, "prompt": list("abcdefghijk")}, "110,000 videos"),
        ({"height": 16384, "width": 16384, "num_frames": 81}, "past the limit"),
        ({"height": 4096, "width": 4096, "num_frames": 81}, "past the limit of 1,000,000 tokens"),
    ],
)
def test_oversized_request_is_refused(tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        generate(tmp_path, **{"prompt": "a"} | options)


def test_unwritable_output_folder_is_refused_during_planning(tmp_path):
    (tmp_path / "file").touch()
    settings = GenerationSettings.parse({"model_path": "tiny", "prompt": "a", "output_dir": tmp_path / "file/out"})
    with pytest.raises(RequestError, match="Cannot write to"):
        plan_generation(settings)


def test_video_without_a_settings_file_is_not_overwritten(tmp_path):
    (video,) = generate(tmp_path, prompt="a disc")
    Path(video.video).write_bytes(b"edited")
    Path(video.settings).unlink()
    generate(tmp_path, prompt="a disc")
    assert Path(video.video).read_bytes() == b"edited"


def test_image_url_signature_is_not_saved_in_the_settings_file(tmp_path):
    Image.fromarray(np.full((32, 48, 3), 200, np.uint8)).save(tmp_path / "a.png")
    with serve(tmp_path) as server:
        (tmp_path / "p.txt").write_text(f"a disc --i {server.url}/a.png?pass=secret")
        (video,) = generate(tmp_path / "out", model_path="tiny-i2v", prompt_file=tmp_path / "p.txt")
    assert json.loads(Path(video.settings).read_text())["image"] == f"{server.url}/a.png"


def test_prompts_are_encoded_in_batches_on_demand(tmp_path, monkeypatch):
    encoded = []
    encode = Umt5Encoder.encode

    def recording(encoder, texts):
        encoded.extend(texts)
        return encode(encoder, texts)

    monkeypatch.setattr(Umt5Encoder, "encode", recording)
    prompts = [f"disc {number}" for number in range(200)]
    settings = GenerationSettings.parse({"model_path": "tiny", "prompt": prompts, "output_dir": tmp_path} | SIZE)
    plan = plan_generation(settings)
    worker = VideoWorker(plan.store, [request.case for request in plan.requests])
    worker.complete(plan.requests[0])
    assert len(encoded) < 100
    worker.complete(plan.requests[150])
    assert "disc 150" in encoded
