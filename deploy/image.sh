#!/usr/bin/env bash
# Makes a container image of Runyard, for agents in Kubernetes and for the chart's scheduler. It holds the program, the
# libraries that it loads and this machine's root certificates, so it needs no base image.
#
# Usage: deploy/image.sh NAME [PROGRAM]
set -euo pipefail
name=${1:?give the image a name, as in: deploy/image.sh registry.example.com/ml/runyard:0.1.0}
program=${2:-$(command -v runyard)} || { echo "runyard is not on PATH; give its path after the name" >&2; exit 2; }

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
install -d -m 1777 "$root/tmp"
install -D "$program" "$root/usr/bin/runyard"
for library in $(ldd "$program" | grep -o '/[^ ]*'); do
    install -D "$library" "$root$library"
    # Before version 2.34, the C library loads these to look up a name.
    case $library in */libc.so.*)
        find "$(dirname "$library")/" -maxdepth 1 \( -name 'libnss_dns.so.2' -o -name 'libnss_files.so.2' -o -name 'libresolv.so.2' \) \
            -exec install -t "$root$(dirname "$library")" {} +
    esac
done
for bundle in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem; do
    [ ! -f $bundle ] || install -D -m 644 $bundle "$root/etc/ssl/certs/ca-certificates.crt"
done
tar --create --directory "$root" --owner 0 --group 0 . |
    docker import --change 'ENTRYPOINT ["/usr/bin/runyard"]' --change 'ENV PATH=/usr/bin' - "$name"
