#!/usr/bin/env bash
# ./install.sh --demo [--port N]   runs llamasup from this checkout on small real models; needs no root
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
source scripts/venv.sh

if [[ ${1:-} != --demo ]]; then
    echo "usage: ./install.sh --demo [--port N]" >&2
    exit 2
fi
checkout_venv demo
exec .venv/bin/python -m llamasup.demo "${@:2}"
