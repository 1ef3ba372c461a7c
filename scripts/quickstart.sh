#!/usr/bin/env bash
# Install, fetch a small model and chat with it. With a question, or outside a terminal, stream one answer.
set -euo pipefail
root=$(dirname "$0")/..
usage='usage: quickstart.sh ["A question"] [--model NAME]'
small=HuggingFaceTB/SmolLM2-135M-Instruct
model=$small
question=
while [ $# -gt 0 ]; do
  case $1 in
    -h | --help) echo "$usage"; exit ;;
    --model=*) model=${1#*=} ;;
    --model) model=${2:?needs a name; $usage}; shift ;;
    --*) echo "$usage" >&2; exit 2 ;;
    *) question=${question:+$question }$1 ;;
  esac
  shift
done

"$root/scripts/setup.sh" --no-tests
if [ -z "$question" ] && [ -t 0 ] && [ -t 1 ]; then
  # A model this small rambles at its own temperature, and may never stop.
  [ "$model" != "$small" ] || set -- --temperature 0.2 --max-tokens 500
  exec "$root/.venv/bin/vsgl" run "$model" "$@"
fi
question=${question:-Why is the sky blue? Answer in two sentences.}
printf '\n> %s\n\n' "$question"
exec "$root/.venv/bin/vsgl" run "$model" --temperature 0 --max-tokens 200 <<< "$question"
