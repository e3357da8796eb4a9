"""The settings that the stored fixtures were written with. They may be added to, and never changed."""

from fastvideo_core import Sample, Text

_SIZE = {"max_height": 32, "max_width": 32, "num_frames": 9, "samples_per_file": 2}
CLIPS = _SIZE | {"model_path": "tiny", "validation_dataset_file": "input/prompts.json"}
ROLLOUTS = CLIPS | {"model_path": "tiny-i2v", "preprocess_task": "ode_trajectory", "num_inference_steps": 4}
TRAINING = {
    "model_path": "tiny",
    "lora_rank": 1,
    "learning_rate": 0.01,
    "ema_decay": 0.5,
    "mixed_precision": "no",
    "nproc_per_node": 1,
    "wandb_mode": "disabled",
}
PACKING = {
    "max_tokens": 32,
    "look_ahead": 5,
    "tokens": {"text_begin": 1, "text_end": 2, "vision_begin": 3, "vision_end": 4},
    "groups": {"texts": {"datasets": [{"source": "mine"}]}},
}


def packed_samples():
    return [Sample(str(length), [Text([9] * length)]) for length in range(1, 20)]
