# From the repository's root:  docker build -f deployments/Dockerfile -t stepsafe .
# PyTorch's wheels bring cuBLAS and cuDNN, so CUDA's base image is enough.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# torch.compile needs a compiler and Python's headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv tini tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv

ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    HF_HOME=/models \
    PREFECT_SERVER_ANALYTICS_ENABLED=false

# torch is several GB. In a layer of its own, it survives a change of the source.
COPY constraints.txt /src/
RUN pip install -c /src/constraints.txt torch
COPY . /src
RUN pip install -c /src/constraints.txt "/src[video,parquet,kubernetes]" \
    && install -d -o ubuntu -g ubuntu /models

USER 1000:1000
WORKDIR /home/ubuntu

# As process 1, Python would reap no orphans, and would not die of a SIGTERM that comes before its handlers.
ENTRYPOINT ["tini", "--"]
CMD ["stepsafe", "worker", "--pool", "stepsafe"]
