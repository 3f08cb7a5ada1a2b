#!/usr/bin/env bash
# Sets up the environment and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh" test

cd "$root"
exec python -m pytest "$@"
