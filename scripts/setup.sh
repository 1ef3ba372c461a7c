#!/usr/bin/env bash
# Make .venv, with vsgl and its test tools in it, or with --no-tests, vsgl alone. Does nothing if that is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
whole=$(cat pyproject.toml scripts/constraints.txt | cksum)
case "$*" in
  "") wanted=$whole package='.[dev]' ;;
  --no-tests) wanted="$whole without tests" package=. ;;
  *) echo "usage: setup.sh [--no-tests]" >&2; exit 2 ;;
esac
case "$(cat .venv/installed 2>/dev/null)" in "$whole" | "$wanted") exit 0 ;; esac

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "vsgl needs Python 3.11 or later; set PYTHON to one" >&2
  exit 1
fi

# pip is silent for minutes while it unpacks, so the time is shown beside its last line. A terminal gets one line that
# is redrawn, and anything else gets a line every ten seconds.
show_progress() {
  local tick=0 line
  while kill -0 $$ 2> /dev/null; do
    line=$(tail -n 1 .venv/install.log)
    if [ -t 2 ]; then
      printf '\r\033[K[%d s] %.68s' "$SECONDS" "$line" >&2
    elif ((tick++ % 10 == 0)); then
      printf '[%d s] %.100s\n' "$SECONDS" "$line" >&2
    fi
    sleep 1 > /dev/null 2>&1
  done
}

stop_progress() {
  trap - EXIT
  kill "$progress" 2> /dev/null || true
  wait "$progress" 2> /dev/null || true
  [ ! -t 2 ] || printf '\r\033[K' >&2
}

echo "Installing into .venv; the first time takes a few minutes, and the log is .venv/install.log" >&2
mkdir -p .venv
echo "Making the virtual environment" > .venv/install.log
show_progress &
progress=$!
trap stop_progress EXIT
status=0
{
  "$python" -m venv .venv &&
    PYTHONUNBUFFERED=1 .venv/bin/pip install --constraint scripts/constraints.txt --editable "$package"
} >> .venv/install.log 2>&1 || status=$?
stop_progress
if [ "$status" != 0 ]; then
  tail -n 30 .venv/install.log >&2
  exit 1
fi
echo "$wanted" > .venv/installed
echo "Installed in $SECONDS s" >&2
