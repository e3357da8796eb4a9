# fvflow distill deployments/configs/distill-wan2.1-t2v-1.3b-dmd.yaml
# A 3-step student with the settings that FastVideo published for FastWan: a batch of 64 for 4,000 steps.
# It fits 8 GPUs of 80 GB and 128 GB of host memory.
model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
output_dir: runs/wan2.1-t2v-1.3b-dmd

preprocess:
  input: data/prompts.txt
  num_frames: 81

train:
  objective: dmd
  dmd_denoising_steps: [1000, 757, 522] # shifted already
  flow_shift: 8
  guidance_scale: 4.5 # this, the rate and the weight decay are also the defaults of dmd
  max_train_steps: 4000
  nproc_per_node: 8
  gradient_accumulation_steps: 8
  learning_rate: 2.0e-6
  weight_decay: 0.01
  held_out_samples: 8
  weight_only_checkpointing_steps: 1000 # no loss tells when to stop, so judge several
