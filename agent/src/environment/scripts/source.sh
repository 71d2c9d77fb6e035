# shellcheck shell=sh disable=SC2154
# Installs pip's packages where that runs their build scripts. In a container it can write to its own prefix alone,
# which shares no file with another, and to its submitter's SOURCE_CACHE.
step "Building pip packages"
tools=$BUILD_ROOT/tools/$TOOLS_EDITION
export PATH="$prefix/bin:$PATH:$tools/git/bin"
export UV_CACHE_DIR="$SOURCE_CACHE/uv" PIP_CACHE_DIR="$SOURCE_CACHE/pip" UV_LINK_MODE=copy
if ! uv_install "$tools/uv/bin/uv"; then
    step "Installing them with pip, since uv could not"
    python -m pip install --requirement requirements.txt --constraint constraints.txt
    python -m pip list --format=freeze >outputs/pip-packages.txt
fi
if grep -q 'git+' requirements.txt; then
    python -m pip freeze | grep ' @ git+' >outputs/git-packages.txt || true
fi
