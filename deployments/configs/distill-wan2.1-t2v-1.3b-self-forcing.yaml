# fvflow distill deployments/configs/distill-wan2.1-t2v-1.3b-self-forcing.yaml
# A causal 4-step student with the settings of Self-Forcing's authors: a 14B teacher, and a batch of 64 for 600 steps.
# It fits 8 GPUs of 80 GB and 128 GB of host memory.
model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
output_dir: runs/wan2.1-t2v-1.3b-self-forcing

preprocess:
  input: data/prompts.txt
  num_frames: 81

rollouts: # from the student's own base, which costs a fifth of the teacher's
  model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  guidance_scale: 6
  max_samples: 16000

ode_init:
  max_train_steps: 3000
  learning_rate: 2.0e-6

train:
  objective: self_forcing
  teacher_path: Wan-AI/Wan2.1-T2V-14B-Diffusers
  student_timesteps: [1000, 750, 500, 250]
  flow_shift: 5
  guidance_scale: 4
  max_train_steps: 600
  nproc_per_node: 8
  gradient_accumulation_steps: 8
  learning_rate: 2.0e-6
  critic_learning_rate: 4.0e-7
  betas: [0, 0.999]
  critic_betas: [0, 0.999]
  weight_decay: 0.01
  max_grad_norm: 10
  ema_decay: 0.99
  ema_start_step: 200
  held_out_samples: 8
  weight_only_checkpointing_steps: 200
