# Full fine-tuning of Wan2.1 I2V 14B at 480p, on 8 GPUs of 80 GB and 128 GB of host memory.
model_path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
output_dir: runs/wan2.1-i2v-14b-480p

preprocess:
  input: data/clips
  preprocess_task: i2v
  num_frames: 77
  validation_dataset_file: data/validation.json

train:
  nproc_per_node: 8
  sp_size: 4
  gradient_accumulation_steps: 4
  max_train_steps: 2000
  learning_rate: 1.0e-5
  checkpointing_steps: 100
  validation_steps: 200
  validation_sampling_steps: 40

validation:
  num_inference_steps: 40
