# From the top of the checkout: docker build -f deploy/Dockerfile -t fidfleet .
# Torch's wheels bring their own CUDA libraries, so the host needs only a driver.
FROM python:3.12-slim
# Triton, which runs the network on an H100, builds its launcher with a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists
ENV TRITON_CACHE_DIR=/home/fidfleet/.cache/triton
ARG EXTRAS=diffusers,parquet
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]" \
    && rm -r /source \
    && useradd --uid 10001 --create-home fidfleet \
    && install -d -o fidfleet /home/fidfleet/.cache /home/fidfleet/work
USER 10001
WORKDIR /home/fidfleet/work
ENTRYPOINT ["fidfleet"]
