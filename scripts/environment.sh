# Sourced by the other scripts: `. scripts/environment.sh EXTRAS` makes .venv, installs the package there and activates it.
# With LOWEST=1 it makes .venv/lowest, with the lowest releases that the package allows.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=".venv${LOWEST:+/lowest}"
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
. "$venv/bin/activate"
wanted="$(cat pyproject.toml scripts/constraints.txt ${LOWEST:+.ci/lowest.txt} | cksum)"
if [ "$(cat "$venv/installed-$1" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing into $venv; the first time takes a few minutes."
  python -m pip install --quiet -c scripts/constraints.txt ${LOWEST:+-c .ci/lowest.txt} --editable ".[$1]"
  echo "$wanted" > "$venv/installed-$1"
fi
