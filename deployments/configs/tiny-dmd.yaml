# fvflow distill deployments/configs/tiny-dmd.yaml
# A 2-step student of the tiny model. It runs offline, in minutes on a CPU.
model_path: tiny
output_dir: runs/tiny-dmd

preprocess:
  max_height: 64
  max_width: 64
  num_frames: 9

train:
  objective: dmd
  student_timesteps: [1000, 500]
  guidance_scale: 3
  max_train_steps: 800
  student_every: 4
  train_batch_size: 4
  learning_rate: 1.0e-4
  lr_scheduler: linear
  critic_learning_rate: 6.0e-4
  betas: [0, 0.999]
  critic_betas: [0, 0.999]
  weight_decay: 1.0e-4
  nproc_per_node: 1
  mixed_precision: "no"

judge:
  num_inference_steps: 20
  num_videos: 6

prompts:
  - a blue disc moves right over purple and orange dots
  - a pink disc moves up over red and cyan dots
  - a orange disc moves up over black and yellow bands
  - a green disc moves right over red and yellow dots
  - a white disc moves right over red and orange dots
  - a pink disc moves up over black and white dots
  - a yellow disc moves right over blue and orange diamonds
  - a white disc moves up over green and cyan bands
  - a pink disc moves right over black and white bands
  - a black disc moves left over green and cyan diamonds
  - a purple disc moves down over blue and yellow diamonds
  - a orange disc moves left over black and pink columns
  - a pink disc moves left over purple and yellow diamonds
  - a purple disc moves down over green and cyan bands
  - a orange disc moves left over green and pink dots
  - a red disc moves right over blue and white diamonds
  - a cyan disc moves down over red and yellow columns
  - a orange disc moves down over purple and yellow diamonds
  - a purple disc moves right over green and pink columns
  - a white disc moves right over green and cyan dots
  - a green disc moves down over red and orange dots
  - a blue disc moves left over black and pink diamonds
  - a pink disc moves left over green and cyan diamonds
  - a green disc moves left over blue and white columns
