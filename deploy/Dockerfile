# From the repository's root: docker build --file deploy/Dockerfile --tag outboxd:0.1.0 .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package outboxd && strip target/release/outboxd

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 tzdata \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/outboxd /usr/local/bin/
USER 65534:65534
ENTRYPOINT ["outboxd"]
CMD ["run"]
