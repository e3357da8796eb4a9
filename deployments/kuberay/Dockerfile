# From the project's root: docker build -f deployments/kuberay/Dockerfile -t IMAGE .
FROM python:3.11-slim

# KubeRay's probes call wget, and it submits jobs through the dashboard, which the metrics extra brings.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md requirements.txt /src/
COPY fastvideo_core /src/fastvideo_core
COPY flows /src/flows
COPY tasks /src/tasks
COPY deployments /src/deployments
RUN pip install --no-cache-dir --constraint /src/requirements.txt "/src[curation,metrics]"

# GKE mounts the driver, with nvidia-smi, here. Elsewhere the container toolkit mounts what the capabilities name.
ENV PATH=/usr/local/nvidia/bin:$PATH
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The user is given by number, since Kubernetes cannot tell from a name that it is not root.
RUN useradd --uid 1000 --create-home fvflow
USER 1000
ENV HOME=/home/fvflow
WORKDIR /home/fvflow

# Without this file, Ray asks cloud metadata addresses where it is.
RUN echo '{}' > "$HOME/ray_bootstrap_config.yaml"
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
