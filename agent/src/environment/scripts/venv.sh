# shellcheck shell=sh disable=SC2154
# Stands in for conda.sh on a node with neither Docker nor micromamba. PYTHON_VERSION may be empty.
step "Making a virtual environment, since the node has neither Docker nor micromamba"
python=python$PYTHON_VERSION
if ! "$python" -c '' 2>/dev/null || [ -z "$PYTHON_VERSION" ]; then
    python=python3
    found=$(python3 --version) || {
        echo "The node has no python3 either. Install micromamba on its PATH."
        exit 1
    }
    [ -z "$PYTHON_VERSION" ] || echo "warning: the node has no Python $PYTHON_VERSION, so its $found is used"
fi
"$python" -m venv "$prefix"

if [ -f requirements.txt ]; then
    step "Installing pip packages"
    "$prefix/bin/python" -m pip install --requirement requirements.txt --constraint constraints.txt
fi
"$prefix/bin/python" -m pip list --format=freeze >outputs/pip-packages.txt
