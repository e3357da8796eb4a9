# A LoRA of Wan2.2 TI2V 5B that serves both from text and from a picture.
# It fits 1 GPU of 48 GB and 64 GB of host memory.
model_path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
output_dir: runs/wan2.2-ti2v-5b-lora

preprocess:
  input: data/clips
  max_height: 480
  max_width: 832
  num_frames: 121

train:
  lora_rank: 32
  learning_rate: 1.0e-4
  max_train_steps: 2000
  first_frame_rate: 0.5
  held_out_samples: 4
  export_adapter_only: true

compare: true
