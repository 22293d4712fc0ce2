# Targets: frontend, executor and executor-cuda. Each holds only its own service's dependencies.
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN pip install "pip>=25.1" \
    && useradd --uid 10001 --create-home tokenloom \
    && install -d -o tokenloom /cache
# Models, their hashes and compiled kernels, which a volume keeps between starts.
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface NUMBA_CACHE_DIR=/cache/numba CUPY_CACHE_DIR=/cache/cupy
WORKDIR /app
COPY pyproject.toml constraints.txt ./
ENTRYPOINT ["tokenloom"]

FROM base AS wheel
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM base AS frontend
RUN pip install --constraint constraints.txt --group frontend
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
EXPOSE 50051 8000
CMD ["frontend", "--host=0.0.0.0"]

FROM base AS executor
# The default torch for Linux is a CUDA build. PyTorch's index of CPU wheels saves several GB.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --constraint constraints.txt --group executor
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
EXPOSE 50052
CMD ["executor", "--host=0.0.0.0"]

FROM base AS executor-cuda
RUN pip install --constraint constraints.txt --group executor --group cuda
# What NVIDIA's base images set. Some clusters mount the driver there, and leave the loader's cache alone.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
EXPOSE 50052
CMD ["executor", "--host=0.0.0.0", "--device=cuda"]
