# One image for every role. From the top of the checkout:
#
#     docker build --file deploy/Dockerfile --tag aenv:0.1.0 .
#
# With `--build-arg PACKAGES=ready` it builds nothing, and takes the one release tarball that is in target/packages.
ARG PACKAGES=built

FROM rust:1-bookworm AS built
WORKDIR /src
COPY . .
RUN deploy/package /packages

FROM scratch AS ready
COPY target/packages/*-linux.tar.gz /packages/

FROM ${PACKAGES} AS packages

FROM debian:bookworm-slim AS unpacked
COPY --from=packages /packages/*-linux.tar.gz /tmp/aenv.tar.gz
RUN tar --extract --file /tmp/aenv.tar.gz --directory /tmp && /tmp/aenv-*/install

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl debian-archive-keyring kmod mmdebstrap tini xz-utils \
    && rm -rf /var/lib/apt/lists/*
COPY --from=unpacked /usr/local /usr/local
ARG AENV_DEBIAN_MIRROR
ARG AENV_FIRECRACKER_MIRROR
# Firecracker is asked for by name, since the machine that builds the image need not be able to run it. `setup` ends
# by checking that machine, so what counts is what it has installed.
RUN aenv setup --backend firecracker; cd /var/cache/aenv/firecracker && ls kernel/vmlinux v*/firecracker v*/jailer
# No process outlives the container, so a server of its own pauses its sandboxes as it stops.
ENV AENV_HOME=/var/lib/aenv AENV_LISTEN=0.0.0.0:8000 AENV_PAUSE_ON_STOP=true
EXPOSE 8000
ENTRYPOINT ["tini", "--", "aenv"]
CMD ["serve"]
