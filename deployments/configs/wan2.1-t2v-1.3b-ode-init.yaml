# A block-causal 4-step student, initialised from Wan2.1 T2V 1.3B's own trajectories.
# The 21 latent frames of 81 make seven blocks of three. It fits 1 GPU of 48 GB and 32 GB of host memory.
model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
output_dir: runs/wan2.1-t2v-1.3b-ode-init

preprocess:
  input: data/prompts.txt
  preprocess_task: ode_trajectory
  num_frames: 81

train:
  objective: ode_init
  max_train_steps: 3000
  learning_rate: 2.0e-6
  validation_steps: 500
