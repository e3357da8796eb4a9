# The same model with its clips and dataset in S3, encoded and validated on a running Ray cluster.
# Training runs on this machine, and the nodes must see output_dir to load the export.
model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
output_dir: /shared/runs/wan2.1-t2v-1.3b
ray_address: auto

preprocess:
  input: s3://my-bucket/clips
  output_dir: s3://my-bucket/datasets/t2v-480p
  num_frames: 77
  aspect_buckets: auto
  reject_blank: true
  reject_static: true

train:
  max_train_steps: 2000
  gradient_checkpointing: true
