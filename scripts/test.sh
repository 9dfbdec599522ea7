#!/usr/bin/env bash
# Sets up an environment and runs all tests. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/environment.sh" dev
exec python -m pytest "$@"
