# From the repository's root: make portable && docker build -f deploy/Dockerfile -t paramd .
# Untested as an image: only the tarball that it unpacks is, in a minimal Debian 13.

FROM debian:13-slim AS unpacked
COPY build/portable/dist/paramd-*.tar.gz /tmp/
RUN mkdir /paramd && tar -xzf /tmp/paramd-*.tar.gz -C /paramd --strip-components=1

FROM debian:13-slim
# The authorities are for S3. The user is a number, which Kubernetes can check against runAsNonRoot.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 paramd && useradd --uid 10001 --gid 10001 paramd
COPY --from=unpacked /paramd/bin /usr/local/bin
COPY --from=unpacked /paramd/lib /usr/local/lib
COPY --from=unpacked /paramd/share/doc /usr/local/share/doc
USER 10001:10001
EXPOSE 2222
# With neither TF_CONFIG nor --listen, it is reachable only from inside the container.
# It serves the hosts that TF_CONFIG lists. With --listen alone, name the callers with --allow.
ENTRYPOINT ["paramd"]
