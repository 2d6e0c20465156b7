# shellcheck shell=bash
# Sourced by the scripts at the top of the repository, from there.

# Prints the first Python that is new enough and can make a virtual environment.
find_python() {
    local python
    for python in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            command -v "$python"
            return
        fi
    done
    echo "llamasup needs Python 3.11 or later with its venv module (Debian and Ubuntu: apt install python3-venv)." >&2
    return 1
}

# Makes .venv hold this checkout with the given extras. Does nothing if it already does.
checkout_venv() {
    local python stamp=".venv/installed-$1"
    if cmp -s pyproject.toml "$stamp"; then return; fi
    echo "==> Installing Python packages into .venv"
    python=$(find_python) || return
    [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
    .venv/bin/pip install --quiet --disable-pip-version-check --editable ".[$1]"
    cp pyproject.toml "$stamp"
}
