# shellcheck shell=sh disable=SC2154
# Fetches Runyard from its scheduler, and runs `runyard agent` with this script's arguments, or else with --install.
# RUNYARD_JOIN_TRIES says how often to look for the scheduler, with 5 s between.

fail() {
    printf 'error: %s\nhint: %s\n' "$1" "$2" >&2
    exit 1
}

# The pinned key takes the place of a certificate authority. On standard input, the secret is in no process list.
fetch() {
    printf 'header = "authorization: Bearer %s"\n' "$secret" |
        curl --disable --config - --fail --silent --show-error --noproxy '*' --insecure --pinnedpubkey "$pin" \
            --connect-timeout 5 --speed-limit 1 --speed-time 30 --output "$2" "$1" 2>>"$folder/errors"
}

download() {
    : >"$folder/errors"
    for address in $addresses; do
        fetch "$address/runyard" "$folder/runyard" && return
    done
    return 1
}

# As a function, nothing of it runs if the script was cut short.
main() {
    [ "$(uname -sm)" = "Linux $architecture" ] ||
        fail "checking the architecture: this is $(uname -sm), and the scheduler's program is for Linux $architecture" \
            "build Runyard for this machine, and run \`runyard agent --install --join TOKEN\` on it"
    command -v curl >/dev/null || fail "checking for curl: it is not installed" "install it, and try again"
    folder=$(mktemp -d "${TMPDIR:-/var/tmp}/runyard.XXXXXX") || fail "there is no temporary folder" "set TMPDIR"
    trap 'rm -rf "$folder"' EXIT
    tries=${RUNYARD_JOIN_TRIES:-1}
    until download; do
        tries=$((tries - 1))
        [ "$tries" -gt 0 ] || fail "reaching the scheduler at $addresses: $(tr '\n' ' ' <"$folder/errors")" \
            "it needs \`--listen\` or \`addresses\` with an address that this machine can reach, and that port open"
        sleep 5
    done
    chmod +x "$folder/runyard"
    said=$("$folder/runyard" --version 2>&1) ||
        fail "checking glibc: the program does not run with $(getconf GNU_LIBC_VERSION || echo "this C library"): $said" \
            "a release build needs glibc 2.28, and a TMPDIR that is not mounted noexec"
    [ $# -gt 0 ] || set -- --install
    export RUNYARD_JOIN="$token"
    case " $* " in
    *" --install "*) "$folder/runyard" agent "$@" </dev/null ;;
    *) exec "$folder/runyard" agent "$@" </dev/null ;;
    esac
}

main "$@"
