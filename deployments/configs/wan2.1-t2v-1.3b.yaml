# Full fine-tuning of Wan2.1 T2V 1.3B at 480p: fvflow run deployments/configs/wan2.1-t2v-1.3b.yaml
# It fits 1 GPU of 48 GB and 32 GB of host memory. Relative paths start at the working directory.
model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
output_dir: runs/wan2.1-t2v-1.3b

preprocess:
  input: data/clips
  max_height: 480
  max_width: 832
  num_frames: 77

train:
  max_train_steps: 2000
  gradient_accumulation_steps: 4
  learning_rate: 1.0e-5

# No min_ssim: SSIM shows drift and overfitting, and cannot rank real fine-tunes.
validation:
  num_inference_steps: 50
