# From the repository's root:
#   docker build -f services/operator/Dockerfile -t allrail:0.1.0 .
#   docker build -f services/operator/Dockerfile -t allrail-pytorch:0.1.0 --target pytorch .
ARG RUST=docker.io/library/rust:1.95-bookworm
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${RUST} AS source
RUN apt-get update && apt-get install -y --no-install-recommends \
    cmake libclang-dev pkg-config libnl-3-dev libnl-route-3-dev libibverbs-dev python3-pip
WORKDIR /source
COPY . .

FROM source AS binaries
RUN cargo build --locked --release --features rdma --bin allrail --bin allrail-operator --example elastic \
    && install -s -D -t /out target/release/allrail target/release/allrail-operator target/release/examples/elastic \
    && rm -rf target

FROM source AS wheel
RUN pip wheel --no-deps --wheel-dir /wheel --config-settings build-args="--locked --features extension,rdma" . \
    && rm -rf target

FROM ${BASE} AS base
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --create-home allrail

FROM base AS pytorch
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheel /wheel
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir /wheel/*.whl "torch>=2.14" numpy
COPY examples/*.py /examples/
ENV PATH=/opt/venv/bin:$PATH
USER 65532

FROM base AS allrail
COPY --from=binaries /out/allrail /out/allrail-operator /usr/local/bin/
COPY --from=binaries /out/elastic /examples/
USER 65532
CMD ["allrail", "--help"]
