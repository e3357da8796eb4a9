"""The settings that the stored fixtures were written with. Add new ones, but never change these."""

import json
import shutil

from fastvideo_core import Sample, Text
from tests.support.reference import T2V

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


# Since format 2.
CURATION = {"input": "footage", "output_dir": "curated", "captioner_model": "seer"}
STUDENT = TRAINING | {"objective": "self_forcing", "student_timesteps": "1000,500", "student_every": 1}
STUDENT |= {"block_frames": 1, "export_adapter_only": True}
SNAPSHOTS = TRAINING | {"max_train_steps": 2, "snapshot_steps": 1, "export_adapter_only": True}
SAMPLING = {"prompt": "a red disc", "num_inference_steps": 3, "height": 32, "width": 32, "num_frames": 9}
JUDGING = SAMPLING | {"model_path": "student/export", "output_dir": "judgement", "num_videos": 2}
ENDS = _SIZE | {"model_path": "flf2v", "preprocess_task": "flf2v"}
LTX2 = _SIZE | {"model_path": "ltx2", "max_height": 64, "max_width": 64, "train_fps": 16}

# Since format 3.
FOLDERS = _SIZE | {"model_path": "tiny", "mask_path": "folders/masks", "mask_min_value": 0.25}
FOLDERS["folders"] = [{"path": "folders/dogs", "is_reg": True}, {"resolutions": ["32x32", "48x48"], "num_repeats": 3}]
IN_CONTEXT = TRAINING | {"model_path": "ltx2", "max_train_steps": 1, "export_adapter_only": True}
PAIR = TRAINING | {"model_path": "experts", "data_path": "clips", "output_dir": "pair", "max_train_steps": 1}


def write_experts(folder):
    """Write the tiny model in Wan2.2's layout. Both experts are copies, so their bytes are the same on every CPU."""
    shutil.copytree(T2V, folder)
    shutil.copytree(T2V / "transformer", folder / "transformer_2")
    index = json.loads((folder / "model_index.json").read_text())
    index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
