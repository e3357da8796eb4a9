# A LoRA of LTX-2 with any sound that the clips have, at the rank and rate of Lightricks' own. Mind the model's licence.
# It fits 1 GPU of 80 GB and 128 GB of host memory.
model_path: Lightricks/LTX-2
output_dir: runs/ltx2-lora

preprocess:
  input: data/clips
  max_height: 512
  max_width: 768
  num_frames: 121
  train_fps: 24

train:
  lora_rank: 32
  learning_rate: 1.0e-4
  first_frame_rate: 0.5
  max_train_steps: 2000
  held_out_samples: 4
  export_adapter_only: true

compare: true
