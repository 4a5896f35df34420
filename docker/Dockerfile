# Two images of the server. From the root of a checkout:
#
#     docker build -f docker/Dockerfile --target cuda -t strata:cuda .
#     docker build -f docker/Dockerfile --target rocm -t strata:rocm .

FROM rust:1.95-bookworm AS engine
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p strata-setup -p strata-cli -p strata-capi

# Setup fetches NVRTC for this.
FROM engine AS cuda-kernels
ARG ARCHS=sm_75,sm_80,sm_86,sm_89,sm_90,sm_120
RUN target/release/strata-setup package --binaries target/release --arch "$ARCHS" --out /opt/strata

FROM engine AS rocm-kernels
ARG ARCHS=gfx1030,gfx1031,gfx1032,gfx1100,gfx1101,gfx1102,gfx1103,gfx1150,gfx1151,gfx1200,gfx1201
RUN apt-get update && apt-get install -y --no-install-recommends clang-19 lld-19
RUN target/release/strata-setup package --binaries target/release --arch "$ARCHS" --out /opt/strata

FROM debian:bookworm-slim AS server
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY docker/start /usr/local/bin/start
# The install, its run config and all downloads go into the volume.
ENV HOME=/data
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["start"]

# NVIDIA's container toolkit brings in the host's driver and nvidia-smi.
FROM server AS cuda
ENV BACKEND=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-kernels /opt/strata /opt/strata

# The first start fetches ROCm into the volume. These are the libraries that it expects of the system.
FROM server AS rocm
RUN apt-get update && apt-get install -y --no-install-recommends libatomic1 libquadmath0 && rm -rf /var/lib/apt/lists/*
ENV BACKEND=hip
COPY --from=rocm-kernels /opt/strata /opt/strata
