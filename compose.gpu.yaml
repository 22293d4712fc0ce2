# Laid over compose.yaml, runs the executor on one NVIDIA GPU.
services:
  executor:
    build: {target: executor-cuda}
    image: tokenloom-executor-cuda
    environment:
      TOKENLOOM_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
