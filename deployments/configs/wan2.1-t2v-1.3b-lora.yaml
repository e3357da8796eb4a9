# A LoRA for Wan2.1 T2V 1.3B, on 1 GPU of 24 GB and 32 GB of host memory.
# export/ has it merged, and each export-STEP/ as files for diffusers and ComfyUI.
model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
output_dir: runs/wan2.1-t2v-1.3b-lora

preprocess:
  input: data/clips
  num_frames: 77
  aspect_buckets: auto

train:
  nproc_per_node: 1
  lora_rank: 32
  lora_alpha: 16
  learning_rate: 1.0e-4
  lr_warmup_steps: 50
  max_train_steps: 2000
  checkpointing_steps: 100
  held_out_samples: 4

compare: true
