# Build from the repository's root:  docker build -f cluster/Dockerfile -t raytrain:0.1.0 .
# One image serves the head, the workers and the MLflow server. torch's wheel brings the CUDA libraries.
FROM python:3.11-slim

# KubeRay's probes use wget, and train.compile needs a C++ compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY configs /src/configs
COPY raytrain /src/raytrain
# MLflow needs boto3 to keep artifacts on S3.
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src boto3 && rm -rf /src

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
