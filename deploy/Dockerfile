# From the top of the checkout: docker build -f deploy/Dockerfile -t fidfleet .
# Torch's wheels bring their own CUDA libraries, so the host needs only a driver.
FROM python:3.12-slim
ARG EXTRAS=diffusers,parquet
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]" \
    && rm -r /source \
    && useradd --uid 10001 --create-home fidfleet \
    && install -d -o fidfleet /home/fidfleet/.cache /home/fidfleet/work
USER 10001
WORKDIR /home/fidfleet/work
ENTRYPOINT ["fidfleet"]
