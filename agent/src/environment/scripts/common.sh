# shellcheck shell=sh
# Comes before each of the other scripts. The agent sets BUILD_ROOT, BUILD_KEY, MICROMAMBA and TOOLS_CHANNEL.
set -eu
# What is installed must be readable by whoever runs in the image.
umask 022
prefix=$BUILD_ROOT/envs/$BUILD_KEY
scratch=$BUILD_ROOT/builds/$BUILD_KEY
rm -rf "$prefix" "$scratch" "$BUILD_ROOT/bytecode/$BUILD_KEY"
mkdir -p "$BUILD_ROOT/envs" "$scratch/tmp"

# Nothing of the image's or the node's own Python may leak in.
unset CONDA_PREFIX VIRTUAL_ENV PYTHONHOME PYTHONPATH PYTHONDONTWRITEBYTECODE
export PYTHONNOUSERSITE=1 TMPDIR="$scratch/tmp" NO_COLOR=1
export PIP_CACHE_DIR="$BUILD_ROOT/pip" PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_PROGRESS_BAR=off

step() {
    echo "==> $*"
}

# With a home of its own, it does not register its folders in the user's ~/.conda.
run_micromamba() {
    HOME=$scratch MAMBA_ROOT_PREFIX=$BUILD_ROOT CONDA_PKGS_DIRS=$BUILD_ROOT/pkgs "$MICROMAMBA" "$@" --no-rc
}

# Its advice on activating is of no use here, and the rest would bury what matters.
without_chatter() {
    while IFS= read -r line || [ -n "$line" ]; do
        case $line in
        "" | Linking\ * | *──────* | *Shard\ Index* | *\ Starting | *✔\ Done* | *Security\ Warning*) ;;
        To\ activate* | Or\ to\ execute* | *micromamba\ activate\ * | *micromamba\ run\ *) ;;
        *) printf '%s\n' "$line" ;;
        esac
    done
}

# Usage: create PREFIX ARGUMENT...
create() {
    # A POSIX pipeline has only its last command's status.
    rm -f "$scratch/created"
    { run_micromamba create --yes --no-pyc --override-channels --prefix "$@" 2>&1 && : >"$scratch/created"; } | without_chatter
    [ -f "$scratch/created" ]
}
