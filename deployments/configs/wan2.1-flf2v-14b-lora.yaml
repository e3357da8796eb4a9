# A LoRA of Wan2.1 FLF2V 14B, which fills in what lies between two pictures. It trains below the model's 720p.
# It fits 1 GPU of 80 GB and 128 GB of host memory.
model_path: Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers
output_dir: runs/wan2.1-flf2v-14b-lora

preprocess:
  input: data/clips
  preprocess_task: flf2v
  max_height: 480
  max_width: 832

train:
  lora_rank: 32
  learning_rate: 1.0e-4
  max_train_steps: 2000
  held_out_samples: 4
  export_adapter_only: true

compare: true
