#!/usr/bin/env bash
# Sets up the environment and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh" test

cd "$root"
# Most of the time goes into starting processes and into compilers, each of which uses one core.
exec python -m pytest --numprocesses auto --maxprocesses 8 "$@"
