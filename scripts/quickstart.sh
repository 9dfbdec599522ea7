#!/usr/bin/env bash
# Sets up an environment and tunes a small chat model. Results go to outputs/quickstart.
set -euo pipefail
. "$(dirname "$0")/environment.sh" peft
exec python scripts/quickstart.py "$@"
