"""Stored outputs of training and validation, with values that a test chooses."""

import json

from tests.support.media import write_video


def write_training(folder, losses, step_time=0.5):
    (folder / "_fvflow/leases").mkdir(parents=True, exist_ok=True)
    (folder / "train_settings.json").write_text(json.dumps({"max_train_steps": len(losses)}))
    lines = ({"step": step, "train_loss": loss, "step_time": step_time} for step, loss in enumerate(losses, 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_validation(folder, frames, caption="a clip", ssim=0.8, name="ssim.json", **summary):
    path = str(write_video(folder / "video_0.mp4", frames))
    video = {"caption": caption, "video": path, "ssim_mean": ssim, "ssim_by_frame": [ssim] * len(frames)}
    (folder / name).write_text(json.dumps({"ssim_mean": ssim, "videos": [video], **summary}))
