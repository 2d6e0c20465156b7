#!/usr/bin/env bash
# Runs the tests, with any pytest arguments. llama.cpp and the models are fetched once, into ~/.cache/llamasup.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
source scripts/venv.sh

checkout_venv test
exec .venv/bin/python -m pytest --numprocesses 3 --dist loadgroup -ra "$@"
