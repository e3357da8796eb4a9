# From the project's root: docker build -f deployments/kuberay/Dockerfile -t IMAGE .
FROM python:3.11-slim

# KubeRay's probes call wget, and it submits jobs through the dashboard, which ray[default] brings.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md requirements.txt /src/
COPY fastvideo_core /src/fastvideo_core
COPY flows /src/flows
COPY tasks /src/tasks
COPY deployments/prefect.yaml /src/deployments/
RUN pip install --no-cache-dir --constraint /src/requirements.txt "/src[curation]" "ray[default]"

# GKE mounts the driver, with nvidia-smi, here. Elsewhere the container toolkit mounts what the capabilities name.
ENV PATH=/usr/local/nvidia/bin:$PATH
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Without this file, Ray asks cloud metadata addresses where it is.
RUN echo '{}' > /root/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
