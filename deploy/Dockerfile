# One image for every role. From the top of the checkout:
#
#     docker build --file deploy/Dockerfile --tag aenv:0.1.0 .

FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN deploy/build

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl libext2fs2 tini
COPY --from=build /src/target/release/aenv /usr/local/bin/aenv
# Each backend is asked for by name, since the machine that builds the image need not be able to run it. `setup` ends
# by checking that machine, so what counts is what it has installed.
RUN aenv setup --backend container; test -x /var/cache/aenv/bin/criu
RUN aenv setup --backend firecracker; cd /var/cache/aenv/firecracker && ls kernel/vmlinux v*/firecracker v*/jailer
ENV AENV_HOME=/var/lib/aenv AENV_LISTEN=0.0.0.0:8000
EXPOSE 8000
ENTRYPOINT ["tini", "--", "aenv"]
CMD ["serve"]
