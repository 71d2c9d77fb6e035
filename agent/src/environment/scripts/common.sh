# shellcheck shell=sh
# Comes before each of the other scripts. The agent sets BUILD_ROOT, BUILD_KEY, BUILD_PREFIX, MICROMAMBA and TOOLS_CHANNEL.
set -eu
# What is installed must be readable by whoever runs in the image.
umask 022
prefix=$BUILD_PREFIX
scratch=$BUILD_ROOT/builds/$BUILD_KEY
rm -rf "$scratch"
mkdir -p "$scratch/tmp"
[ -w "${HOME:-}" ] || export HOME="$scratch"

# Nothing of the image's or the node's own Python may leak in.
unset CONDA_PREFIX VIRTUAL_ENV PYTHONHOME PYTHONPATH PYTHONDONTWRITEBYTECODE
export PYTHONNOUSERSITE=1 TMPDIR="$scratch/tmp" NO_COLOR=1
export PIP_CACHE_DIR="$BUILD_ROOT/pip" UV_PYTHON_DOWNLOADS=never UV_NO_CONFIG=1
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_PROGRESS_BAR=off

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

# Usage: uv_install UV
# Installs ./requirements.txt within ./constraints.txt, and lists what is there then.
uv_install() {
    uv=$1
    # uv warns of an empty file.
    if [ -s constraints.txt ]; then set -- --constraint constraints.txt; else set --; fi
    # The strategy is pip's: every index counts.
    "$uv" pip install --python "$prefix/bin/python" --index-strategy unsafe-best-match \
        ${REFRESH:+"$REFRESH"} --requirement requirements.txt "$@" &&
        "$uv" pip list --quiet --python "$prefix/bin/python" --format=freeze >outputs/pip-packages.txt
}
