#!/usr/bin/env bash
# Sets up an environment and runs all tests. Arguments go to pytest: `-m "not slow"` is quick, and offline.
set -euo pipefail
. "$(dirname "$0")/environment.sh" dev
# Tiny models gain nothing from threads, so each core runs tests of its own.
OMP_NUM_THREADS=1 exec python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
