# shellcheck shell=sh disable=SC2154
# Installs the channels and packages that the arguments name, and then ./requirements.txt.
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
tools=uv
if grep -q 'git+' requirements.txt && ! command -v git >/dev/null; then
    tools="uv git"
fi
# They get a prefix of their own, so that they neither constrain the environment nor end up in it.
# shellcheck disable=SC2086
create "$scratch/tools" --quiet --channel "$TOOLS_CHANNEL" $tools || true
export PATH="$prefix/bin:$PATH:$scratch/tools/bin"
export UV_CACHE_DIR="$ROOT/uv" UV_PYTHON_DOWNLOADS=never UV_NO_CONFIG=1
# The strategy is pip's: every index counts.
if ! "$scratch/tools/bin/uv" pip install --python "$prefix/bin/python" --index-strategy unsafe-best-match \
    --compile-bytecode --requirement requirements.txt; then
    step "Installing them with pip, since uv could not"
    python -m pip install --requirement requirements.txt
fi
python -m pip list --format=freeze >outputs/pip-packages.txt
