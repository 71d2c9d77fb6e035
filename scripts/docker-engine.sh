# shellcheck shell=bash
# To be sourced. As root, it installs and starts a Docker engine if none answers, and stops that when the script ends.

if [ "$(id -u)" = 0 ] && ! docker info >/dev/null 2>&1; then
    if ! command -v dockerd >/dev/null && command -v apt-get >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq docker.io
    fi
    # Its package may have started it.
    if command -v dockerd >/dev/null && ! docker info >/dev/null 2>&1; then
        mkdir -p .tools/logs
        dockerd >.tools/logs/dockerd.log 2>&1 &
        engine=$!
        trap 'kill $engine' EXIT
        # If it does not come up, scripts/setup says so.
        timeout 60 sh -c 'until docker info >/dev/null 2>&1; do sleep 0.5; done' || true
    fi
fi
