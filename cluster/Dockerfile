# Build from the repository's root:  docker build -f cluster/Dockerfile -t raytrain:0.1.0 .
# One image serves the head, the workers and the MLflow server. torch's wheel brings the CUDA libraries.
FROM python:3.11-slim

# 12.6 needs driver 525 or later. Blackwell GPUs need --build-arg CUDA=13.0, and driver 580.
ARG CUDA=12.6

# KubeRay's probes use wget, and train.compile needs a C++ compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch \
    --index-url "https://download.pytorch.org/whl/cu$(echo "$CUDA" | tr -d .)"

COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY raytrain /src/raytrain
# MLflow needs boto3 to keep artifacts on S3.
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[peft]" boto3 && rm -rf /src

RUN useradd --create-home --uid 1000 ray
# By number, or the kubelet cannot tell under runAsNonRoot that it is not root.
USER 1000
WORKDIR /home/ray
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
# GKE mounts the node's driver here, and tells neither the loader nor the shell.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
