#!/usr/bin/env bash
# Runs the tests, with any pytest arguments. llama.cpp and the models are fetched once, into ~/.cache/llamasup.
#
#   ./test.sh tests/unit    needs no daemon and fetches nothing
#   ./test.sh               adds tests/daemon, on one build of llama.cpp
#   ./test.sh --all         adds tests/system with the soak, the second build, Vulkan and the slow tests
#   ./test.sh FILE[::TEST]  runs all of what is named, as does a folder in tests/system
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
source scripts/venv.sh

checkout_venv test
# The tests start Python hundreds of times, and each start would compile the package anew.
unset PYTHONDONTWRITEBYTECODE
exec .venv/bin/python -m pytest --numprocesses 3 --dist loadgroup -ra "$@"
