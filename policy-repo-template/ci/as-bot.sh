#!/usr/bin/env bash
# as-bot.sh GRANT COMMAND...  runs COMMAND logged in as a bot, with this job's own token, and then drops the login.
# On GitLab the token is in LIMEN_JWT. In GitHub Actions, `limen login` fetches it.
set -euo pipefail
: "${LIMEN_PROXY:?is not set; see README.md}" "${LIMEN_CA_PIN:?is not set; see README.md}"
LIMEN_HOME=$(mktemp -d)
export LIMEN_HOME
trap 'rm -rf "$LIMEN_HOME"' EXIT

if [ -n "${LIMEN_JWT:-}" ]; then
  export LIMEN_JWT_FILE=$LIMEN_HOME/jwt
  printf '%s' "$LIMEN_JWT" >"$LIMEN_JWT_FILE"
fi
limen login --grant "$1" >&2
"${@:2}"
