# fvflow nightly --output-dir /shared/nightly --config deployments/configs/nightly-wan2.1.yaml
# Each case is optional. Give a few clips that never change, by absolute path or URL.
# It fits 1 GPU of 48 GB and 32 GB of host memory.
t2v: # the keys of a config for `fvflow run`, without output_dir
  model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  preprocess:
    input: /shared/nightly-clips
    num_frames: 33
  train:
    max_train_steps: 200
    learning_rate: 5.0e-5
    training_cfg_rate: 0
  validation:
    num_inference_steps: 20

rollout: # the flags of `fvflow preprocess`
  model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  input: /shared/nightly-clips
  num_frames: 33
  num_inference_steps: 8

tolerances: # run it twice after --accept, and set these from the findings
  latents: 0.02
