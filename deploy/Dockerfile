# Runyard, the libraries that it loads, and root certificates. It has no shell.
# The context is a folder that holds the program, such as an unpacked archive or target/dist:
#
#   docker build --file deploy/Dockerfile --tag runyard:0.1.0 FOLDER
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS gather
RUN [ -f /etc/ssl/certs/ca-certificates.crt ] || { apt-get update && apt-get install -y ca-certificates; }
COPY runyard /usr/bin/runyard
RUN runyard --version \
    && for file in /usr/bin/runyard /etc/ssl/certs/ca-certificates.crt $(ldd /usr/bin/runyard | grep -o '/[^ ]*'); do \
        install -D "$file" "/image$file" || exit; \
    done \
    && install -d -m 1777 /image/tmp \
    && install -d -o 1000 -g 1000 /image/home/runyard

FROM scratch
COPY --from=gather /image /
ENV PATH=/usr/bin RUNYARD_HOME=/home/runyard
USER 1000:1000
ENTRYPOINT ["/usr/bin/runyard"]
