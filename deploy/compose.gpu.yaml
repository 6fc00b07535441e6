# docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  poolserve:
    image: poolserve:cuda
    build: {target: cuda}
    environment:
      POOLSERVE_DEVICE: ${POOLSERVE_DEVICE:-cuda} # A replica with no usable GPU exits.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
