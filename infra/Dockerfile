# A cluster node, and the MLflow server. Build it from the repository's root:
#   docker build -f infra/Dockerfile -t clozeline .
FROM python:3.14-slim-bookworm

# Ray's VM launcher reaches nodes with ssh and rsync, and KubeRay's probes may call wget.
# Triton needs gcc for every GPU kernel that it launches, and torch.compile needs g++ on a CPU.
# Debian withdraws superseded versions, so a pin would soon break the build.
# 1000 is also the login user of a cloud VM, who owns the token file that Ray's launcher mounts.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 clozeline

WORKDIR /usr/src/clozeline
COPY constraints.txt .

# Left out, it gives pip's usual torch, which brings CUDA with it. PyTorch's CPU index gives an image without CUDA.
ARG TORCH_INDEX
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --no-cache-dir --constraint constraints.txt torch "ray[default]" boto3 psycopg2-binary

COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

USER 1000
# With usage statistics off, a Ray head still reports that they are off, unless it has no URL to report to.
# GKE mounts NVIDIA's driver libraries at LD_LIBRARY_PATH, and does not register them with the dynamic linker.
ENV HOME=/home/clozeline \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=none \
    MLFLOW_DISABLE_TELEMETRY=true
WORKDIR /home/clozeline

# Without this file a Ray head asks the cloud metadata addresses where it runs, even with usage statistics off.
RUN echo "{}" > ray_bootstrap_config.yaml

CMD ["clozeline", "--help"]
