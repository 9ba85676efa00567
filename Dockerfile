# docker build -t pairing .                              for CUDA 13, which needs NVIDIA driver 580 or later
# docker build -t pairing --build-arg DEVICE=cuda12 .    for CUDA 12, which needs 525 or later
# docker build -t pairing --build-arg DEVICE=cpu .       for the CPU alone, and much smaller
FROM python:3.11-slim-bookworm AS build
ARG DEVICE=cuda
WORKDIR /source
COPY constraints.txt ./
# PyPI's torch for Linux is the CUDA build.
RUN python -m venv /opt/pairing \
    && case "$DEVICE" in \
         cpu) /opt/pairing/bin/pip install --no-cache-dir -r constraints.txt --index-url https://download.pytorch.org/whl/cpu ;; \
         cuda12) /opt/pairing/bin/pip install --no-cache-dir -r constraints.txt --index-url https://download.pytorch.org/whl/cu126 ;; \
         cuda) /opt/pairing/bin/pip install --no-cache-dir -r constraints.txt ;; \
         *) echo "DEVICE must be cpu, cuda or cuda12" >&2; exit 1 ;; \
       esac
COPY pyproject.toml README.md ./
COPY pairing ./pairing
RUN /opt/pairing/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/pairing /opt/pairing
# Triton builds its launcher with the C compiler, the first time that a kernel runs.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home pairing && install --directory --owner pairing /runs
# GKE mounts the driver under /usr/local/nvidia, and tells the loader nothing.
ENV PATH=/opt/pairing/bin:$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /runs
ENTRYPOINT ["pairing"]
