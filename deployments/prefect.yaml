# prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml
# A worker of the pool `fvflow` runs these from its own installation of fastvideo-flows. See docs/guides/prefect.md.
# Prefect parses this file itself, so in a copy's parameters, quote strings such as "16:9", "no" or "007".
name: fastvideo-flows

build: []
push: []
pull: []

definitions:
  work_pool: &work_pool
    name: fvflow
    job_variables:
      env: # Prefect reads some of these before a flow can set them
        DO_NOT_TRACK: "1"
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: "false"

deployments:
  - name: curate
    entrypoint: flows.curate.curate
    description: Cut, score, deduplicate and caption raw footage into clips.csv. Paths must be absolute, or URLs.
    work_pool: *work_pool

  - name: preprocess
    entrypoint: flows.preprocess.preprocess
    description: Build or update a dataset, running a model only for what changed. Paths must be absolute, or URLs.
    work_pool: *work_pool

  - name: rerun
    entrypoint: flows.preprocess.rerun
    description: Redo a dataset's failed, damaged and unfinished shards, or check and redo those that you list, with its stored settings.
    work_pool: *work_pool

  - name: verify
    entrypoint: flows.verify.verify
    description: Check every byte of a dataset. The run's page names each damaged shard, and the rerun that mends it.
    work_pool: *work_pool

  - name: train
    entrypoint: flows.train.train
    description: Fine-tune a video transformer under torchrun, and export it. Paths must be absolute, or URLs.
    work_pool: *work_pool

  - name: validate
    entrypoint: flows.validate.validate
    description: Generate videos, score them against their references, and gate on the mean SSIM.
    work_pool: *work_pool

  - name: compare
    entrypoint: flows.compare.compare
    description: Put a run's snapshots beside its base model on one page, with their held-out loss, and name the best step.
    work_pool: *work_pool

  - name: generate
    entrypoint: flows.generate.generate
    description: Generate videos from prompts, with a base model, an export or a run, and any LoRAs.
    work_pool: *work_pool

  - name: pipeline
    entrypoint: flows.pipeline.pipeline
    description: Preprocess, train and validate. The settings are the keys of a config for `fvflow run`.
    work_pool: *work_pool

  - name: distill
    entrypoint: flows.distill.distill
    description: From prompts to a judged few-step student. The settings are the keys of a config for `fvflow distill`.
    work_pool: *work_pool

  - name: judge
    entrypoint: flows.judge.judge
    description: Compare a student's videos with its teacher's as distributions, and gate on that.
    work_pool: *work_pool

  - name: evaluate
    entrypoint: flows.evaluate.evaluate
    description: Measure videos or models, with intervals, and say which differ beyond chance.
    work_pool: *work_pool

  - name: nightly
    entrypoint: flows.nightly.nightly
    description: Run every stage from scratch, and compare with the baseline. Run it once with `accept` to store one.
    work_pool: *work_pool
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    parameters:
      settings:
        output_dir: ~/fvflow-nightly
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
        slug: nightly
        active: false # turn it on here, in the UI, or with `fvflow serve --nightly`
