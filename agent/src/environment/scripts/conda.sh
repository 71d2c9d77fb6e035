# shellcheck shell=sh disable=SC2154
# Installs the channels and packages that the arguments name, and then ./requirements.txt within ./constraints.txt.
step "Installing conda packages"
if ! "$MICROMAMBA" --version >/dev/null; then
    echo "micromamba cannot run here. A conda file needs an image with glibc, which Alpine and BusyBox lack."
    exit 1
fi
[ -w "${HOME:-}" ] || export HOME="$scratch"

create "$prefix" "$@"
run_micromamba env export --explicit --prefix "$prefix" >outputs/conda-packages.txt

[ -f requirements.txt ] || exit 0
step "Installing pip packages"
# Tools get prefixes of their own, so that they neither constrain the environment nor end up in it.
tools=$BUILD_ROOT/tools/$TOOLS_EDITION
if [ ! -d "$tools" ] && create "$scratch/uv" --quiet --channel "$TOOLS_CHANNEL" uv; then
    mkdir -p "$BUILD_ROOT/tools"
    mv "$scratch/uv" "$tools"
fi
if grep -q 'git+' requirements.txt && ! command -v git >/dev/null; then
    create "$scratch/git" --quiet --channel "$TOOLS_CHANNEL" git || true
fi
export PATH="$prefix/bin:$PATH:$scratch/git/bin"
export UV_CACHE_DIR="$BUILD_ROOT/uv" UV_PYTHON_DOWNLOADS=never UV_NO_CONFIG=1
# uv warns of an empty file.
if [ -s constraints.txt ]; then set -- --constraint constraints.txt; else set --; fi
# The strategy is pip's: every index counts.
if "$tools/bin/uv" pip install --python "$prefix/bin/python" --index-strategy unsafe-best-match \
    ${REFRESH:+"$REFRESH"} --requirement requirements.txt "$@"; then
    "$tools/bin/uv" pip list --quiet --python "$prefix/bin/python" --format=freeze >outputs/pip-packages.txt
else
    step "Installing them with pip, since uv could not"
    python -m pip install --requirement requirements.txt "$@"
    python -m pip list --format=freeze >outputs/pip-packages.txt
fi
if grep -q 'git+' requirements.txt; then
    python -m pip freeze | grep ' @ git+' >outputs/git-packages.txt || true
fi
