# From the top of the checkout: docker build -f deploy/Dockerfile -t fidfleet .
# Torch's wheels bring CUDA 13, so the host needs only NVIDIA's driver, of version 580 or later, and
# a GPU of compute capability 7.5 or later.
FROM python:3.12-slim
# Triton compiles C when it first runs a kernel, as under a generator's torch.compile.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
# GKE mounts the driver's libraries and nvidia-smi here, and leaves it to the image to find them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ARG EXTRAS=diffusers,parquet
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]" \
    && rm -r /source \
    && useradd --uid 10001 --create-home fidfleet \
    && install -d -o fidfleet /home/fidfleet/.cache /home/fidfleet/work
USER 10001
WORKDIR /home/fidfleet/work
ENTRYPOINT ["fidfleet"]
