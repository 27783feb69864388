#!/usr/bin/env bash
# review.sh BRANCH COMMIT FORMAT LIVE  validates and plans what merging COMMIT into BRANCH would give.
# It writes comment.md whether or not the policy is valid, and fails if it is not, or if the comment cannot hold
# every sensitive change. FORMAT is for the log.
# If LIVE is `true` and LIMEN_PROXY is set, the plan is against the cluster; otherwise against BRANCH.
#
# COMMIT may be a stranger's. It is only ever read as git objects: never check it out, and run nothing from it.
set -euo pipefail
branch=$1 commit=$2 format=$3 live=$4
policy=$(dirname "$(dirname "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# comment <TEXT  The first line is how the next run finds this comment again.
comment() {
  { printf '<!-- limen-plan -->\n\n' && cat && printf '\nFor commit %s.\n' "$commit"; } >comment.md
}

# refuse REASON  Indented, the errors are a code block that nothing in them can close.
refuse() {
  { printf '**No plan: %s.**\n\n' "$1" && sed 's/^/    /' "$scratch/errors" | tail -c 30000 | sed '1s/^ */    /'; } | comment
  echo "error: $1" >&2
  exit 1
}

# Merging needs the common ancestor, which a shallow clone lacks.
deepen=--no-tags
if [ "$(git rev-parse --is-shallow-repository)" = true ]; then deepen=--unshallow; fi
git fetch --quiet --no-recurse-submodules "$deepen" origin "+refs/heads/$branch:refs/limen/base" "+$commit:refs/limen/head"
base=$(git rev-parse refs/limen/base)

# Git's account of a conflict quotes file names, so it stays out of the log.
: >"$scratch/errors"
tree=$(git merge-tree --write-tree "$base" refs/limen/head 2>/dev/null) ||
  refuse "this does not merge cleanly; bring the branch up to date"
merged=$(git -c user.name=Limen -c user.email=limen@localhost commit-tree -p "$base" -p refs/limen/head -m Merge "$tree")

if ! limen validate -C "$policy" --rev "$merged" --format "$format"; then
  limen validate -C "$policy" --rev "$merged" 2>"$scratch/errors" || true
  refuse "the policy is not valid"
fi

plan=(limen plan -C "$policy" --rev "$merged" --format markdown)
# `limen plan` exits with this when it wrote a comment in which the sensitive changes do not all fit.
too_long=3

# finish STATUS  keeps the plan as the comment and exits, if `limen plan` made one.
finish() {
  if [ "$1" = 0 ] || [ "$1" = "$too_long" ]; then
    comment <"$scratch/plan"
    if [ "$1" = "$too_long" ]; then echo "error: the sensitive changes do not all fit in the comment; split the change" >&2; fi
    exit "$1"
  fi
}

: >"$scratch/plan"
if [ "$live" = true ] && [ -n "${LIMEN_PROXY:-}" ]; then
  status=0
  bash "$policy/ci/as-bot.sh" ci-planner "${plan[@]}" >"$scratch/plan" || status=$?
  finish "$status"
  # The pull request may be the one that mends the cluster or the bot's grant.
  printf '**There is no live plan; the log of the job says why. This one is against the target branch.**\n\n' \
    >"$scratch/plan"
fi
status=0
"${plan[@]}" --base "$base" >>"$scratch/plan" 2>"$scratch/errors" || status=$?
finish "$status"
refuse "it cannot be compared with the target branch"
