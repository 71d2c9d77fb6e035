# shellcheck shell=bash disable=SC2154
# Runs as root when a virtual machine starts, after the lines that common.sh puts before it.
set -uo pipefail
export HOME=/root

# Google runs it at every start, and its token is good only once.
[ ! -e /var/lib/runyard-booted ] || exit 0

install_docker() {
    if command -v apt-get >/dev/null; then
        export DEBIAN_FRONTEND=noninteractive
        apt-get -o DPkg::Lock::Timeout=300 update -qq && apt-get -o DPkg::Lock::Timeout=300 install -y -qq docker.io curl
    else
        dnf install -y docker
    fi
}

become_node() {
    # `apt-get update` waits for no lock, and a new machine may be updating itself.
    for _ in {1..20}; do
        if command -v docker >/dev/null || install_docker; then break; fi
        sleep 10
    done
    systemctl enable --now docker || return
    base64 -d <<<"$join" |
        RUNYARD_JOIN_TRIES=60 sh -s -- --install --power-off-after "$power_off_after" --power-off-with "$power_off_with" \
            --evicted-when "$notice"
}

if become_node; then
    touch /var/lib/runyard-booted
else
    # It has no agent to notice that nobody is coming to release it.
    sleep "$power_off_after"
    sh -c "$power_off_with"
fi
