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
# `setup` ends by checking the host, which a build's container may not pass. What counts is that it has built CRIU.
RUN aenv setup; test -x /var/cache/aenv/bin/criu
ENV AENV_HOME=/var/lib/aenv AENV_LISTEN=0.0.0.0:8000
EXPOSE 8000
ENTRYPOINT ["tini", "--", "aenv"]
CMD ["serve"]
