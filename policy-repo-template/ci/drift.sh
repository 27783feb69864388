#!/usr/bin/env bash
# drift.sh  fails unless the live release is from the commit that is checked out.
set -euo pipefail
ci=$(dirname "$0")

live=$(bash "$ci/as-bot.sh" ci-planner limen status --format json | jq -er .commit)
head=$(git rev-parse HEAD)
if [ "$live" != "$head" ]; then
  echo "error: the live release is from commit $live, but the branch is at $head;" \
    "see whether the last apply failed, and who published in \`limen admin releases\`" >&2
  exit 1
fi
echo "Commit $head is live."
