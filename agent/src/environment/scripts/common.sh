# shellcheck shell=sh
# Comes before each of the other scripts. The agent sets ROOT, KEY, MICROMAMBA and TOOLS_CHANNEL.
set -eu
prefix=$ROOT/envs/$KEY
scratch=$ROOT/builds/$KEY
rm -rf "$prefix" "$scratch"
mkdir -p "$ROOT/envs" "$scratch/tmp"

# Nothing of the image's or the node's own Python may leak in.
unset CONDA_PREFIX VIRTUAL_ENV PYTHONHOME PYTHONPATH PYTHONDONTWRITEBYTECODE
export PYTHONNOUSERSITE=1 TMPDIR="$scratch/tmp" NO_COLOR=1
export PIP_CACHE_DIR="$ROOT/pip" PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_PROGRESS_BAR=off

step() {
    echo "==> $*"
}

# Usage: create PREFIX ARGUMENT...
create() {
    # With a home of its own, it does not register the folder in the user's ~/.conda.
    HOME=$scratch MAMBA_ROOT_PREFIX=$ROOT CONDA_PKGS_DIRS=$ROOT/pkgs \
        "$MICROMAMBA" create --yes --no-rc --override-channels --prefix "$@"
}
