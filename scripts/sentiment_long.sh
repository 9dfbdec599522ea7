#!/usr/bin/env bash
# Runs the reward-against-KL notebook with ten times the data and five values of beta. Meant for a GPU.
set -euo pipefail
. "$(dirname "$0")/environment.sh" dev
mkdir -p outputs
cp notebooks/3_reward_against_kl.ipynb outputs/sentiment_long.ipynb
NOTEBOOK_SIZE=long exec jupyter execute --inplace outputs/sentiment_long.ipynb
