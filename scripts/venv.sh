# shellcheck shell=bash
# Sourced by the scripts at the top of the repository.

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

# Makes .venv hold the checkout that we are in, with the given extras. Does nothing if it already does.
checkout_venv() {
    local python extra
    if [[ -e .venv/bin/pip ]] && ! .venv/bin/python -I -c 'import pip' 2>/dev/null; then
        # Its Python is gone, or has a new minor version, which does not see the old one's packages.
        rm -f .venv/installed-* .venv/bin/pip .venv/bin/python*
    fi
    if cmp -s pyproject.toml ".venv/installed-$1"; then return; fi
    echo "==> Installing Python packages into .venv"
    python=$(find_python) || return
    [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
    .venv/bin/pip install --quiet --disable-pip-version-check --editable ".[$1]"
    .venv/bin/python -m compileall -q llamasup # or under PYTHONDONTWRITEBYTECODE every start would compile it anew
    for extra in "$1" ${1//,/ }; do cp pyproject.toml ".venv/installed-$extra"; done
}

# Makes a virtual environment that no longer needs the checkout: CHECKOUT VENV SCRATCH.
# pip builds in the source folder, so it gets a copy, and root leaves nothing in the checkout.
release_venv() {
    local python
    python=$(find_python) || return
    echo "==> Installing Python packages into $2" >&2
    mkdir "$3/source" &&
        cp -R "$1"/{pyproject.toml,README.md,LICENSE,llamasup,presets,units} "$3/source" &&
        chmod -R a+rX "$3/source" &&
        "$python" -m venv "$2" >&2 &&
        "$2/bin/python" -I -m pip install --quiet --disable-pip-version-check "$3/source" >&2
}
