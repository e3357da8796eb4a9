# The same model with its clips and dataset in S3, on a running Ray cluster.
# It has 4 nodes, each with 8 GPUs of 80 GB and 128 GB of host memory. Every node must see output_dir.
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
  nnodes: 4
  nproc_per_node: 8
  hsdp_replicate_dim: 4  # weights are sharded within each node
