# shellcheck shell=sh disable=SC2154
# Installs the channels and packages that the arguments name, and then pip's if all of them are published wheels.
# It shares its caches with other builds, so it runs no package's build script. That is left to source.sh.
step "Installing conda packages"
if ! "$MICROMAMBA" --version >/dev/null; then
    echo "micromamba cannot run here. A conda file needs an image with glibc, which Alpine and BusyBox lack."
    exit 1
fi

create "$prefix" "$@"
run_micromamba env export --explicit --prefix "$prefix" >outputs/conda-packages.txt

[ -f requirements.txt ] || exit 0
step "Installing pip packages"
# Tools get prefixes of their own, so that they neither constrain the environment nor end up in it.
tools=$BUILD_ROOT/tools/$TOOLS_EDITION
mkdir -p "$tools"
fetch_tool() {
    [ -d "$tools/$1" ] && return
    if create "$scratch/$1" --quiet --relocate-prefix "$tools/$1" --channel "$TOOLS_CHANNEL" "$1"; then
        [ -d "$tools/$1" ] || mv "$scratch/$1" "$tools/"
    fi
}
fetch_tool uv
if grep -q 'git+' requirements.txt && ! command -v git >/dev/null; then
    fetch_tool git
fi
[ -z "${HAS_SOURCES:-}" ] || exit 0

# source.sh meets the same error, unless it is the one that is provoked below.
until_error() {
    is_shown=true
    while IFS= read -r line; do
        case $line in error:* | *×\ *) is_shown=false ;; esac
        if $is_shown; then printf '%s\n' "$line"; fi
    done
}

# With this home no build script's Python can start, while uv's own isolated look at the interpreter ignores it.
# `--no-build` would choose older versions instead, for the sake of their wheels.
export UV_CACHE_DIR="$BUILD_ROOT/uv" PYTHONHOME=/nonexistent
{ uv_install "$tools/uv/bin/uv" 2>&1 && : >pip-is-done; } | until_error
