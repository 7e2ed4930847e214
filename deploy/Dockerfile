# One image for the UI, the daemon, Celery workers and Kubernetes runs. From the repository's root:
#     docker build -f deploy/Dockerfile -t quant-pipeline .
# torch's wheel brings CUDA's libraries, and the container runtime brings the driver.
FROM python:3.11-slim

# Triton compiles its launchers with a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=target=/source,rw \
    pip install --no-cache-dir -c /source/constraints.txt "/source[celery,k8s,tasks]"
COPY deploy/celery /opt/quant-pipeline/celery

RUN useradd --create-home --uid 1000 pipeline && install -d -o pipeline /data
USER 1000
WORKDIR /data
ENV QUANT_PIPELINE_HOME=/data \
    HF_HOME=/data/huggingface \
    DAGSTER_DISABLE_TELEMETRY=true \
    HF_HUB_DISABLE_TELEMETRY=1

CMD ["quant-pipeline", "--help"]
