# Sourced by the other scripts: `. scripts/environment.sh EXTRAS` makes .venv, installs the package there and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
wanted="$(cat pyproject.toml scripts/constraints.txt | cksum)"
if [ "$(cat ".venv/installed-$1" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing into .venv; the first time takes a few minutes."
  python -m pip install --quiet --constraint scripts/constraints.txt --editable ".[$1]"
  echo "$wanted" > ".venv/installed-$1"
fi
