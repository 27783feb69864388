# Validates each pull request, and keeps its plan in one comment. Set the repository variable LIMEN_URL first.
#
# pull_request_target runs the default branch's copy of this file, so it works for forks, and a pull request cannot
# rewrite its own review. That is safe only while no step checks out or runs anything from the pull request.
name: Limen

on:
  pull_request_target:
    types: [opened, reopened, synchronize, edited] # a change of target branch is an edit

permissions: {}

concurrency:
  group: limen-${{ github.event.pull_request.number }}
  cancel-in-progress: true

env:
  HEAD_SHA: ${{ github.event.pull_request.head.sha }}

jobs:
  # Reads the pull request's text, and can write nothing. Its token is good only for the bot that plans.
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      id-token: write
    outputs:
      comment: ${{ steps.review.outputs.comment }}
    steps:
      - uses: actions/checkout@v5
      - name: Install Limen
        env:
          LIMEN_URL: ${{ vars.LIMEN_URL }}
        run: |
          bash ci/install.sh "$RUNNER_TEMP/limen"
          echo "$RUNNER_TEMP/limen" >>"$GITHUB_PATH"
      - name: Validate and plan
        id: review
        env:
          BASE_BRANCH: ${{ github.event.pull_request.base.ref }}
          # A live plan names people and their sessions, which is not for whoever can fork to ask about,
          # nor for the public to read.
          LIVE: ${{ github.event.pull_request.head.repo.id == github.event.repository.id }}
          VISIBILITY: ${{ github.event.repository.visibility }}
          DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
          LIMEN_PROXY: ${{ vars.LIMEN_PROXY }}
          LIMEN_CA_PIN: ${{ vars.LIMEN_CA_PIN }}
        run: |
          status=0
          if [ "$BASE_BRANCH" != "$DEFAULT_BRANCH" ] || [ "$VISIBILITY" = public ]; then LIVE=false; fi
          bash ci/review.sh "$BASE_BRANCH" "$HEAD_SHA" github "$LIVE" || status=$?
          cat comment.md >>"$GITHUB_STEP_SUMMARY"
          # Encoded, the text can neither start another output nor be read as a command in the next job's log.
          echo "comment=$(gzip <comment.md | base64 -w0)" >>"$GITHUB_OUTPUT"
          exit "$status"

  # Can write a comment, and has no checkout.
  comment:
    needs: plan
    if: ${{ !cancelled() && needs.plan.outputs.comment != '' }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - name: Post the plan
        shell: bash
        env:
          COMMENT: ${{ needs.plan.outputs.comment }}
          NUMBER: ${{ github.event.pull_request.number }}
          TOKEN: ${{ github.token }}
        run: |
          api() {
            curl --fail --silent --show-error --max-time 60 --header "Authorization: Bearer $TOKEN" \
              --request "$1" "$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/$2" "${@:3}"
          }
          newest=$(api GET "pulls/$NUMBER" | jq -r .head.sha)
          if [ "$newest" != "$HEAD_SHA" ]; then
            echo "A newer commit has been pushed; its run posts the plan."
            exit 0
          fi

          # Anyone can write the marker, so the author must match too.
          ours='map(select(.user.login == "github-actions[bot]" and (.body | startswith("<!-- limen-plan -->"))))'
          for page in $(seq 100); do
            comments=$(api GET "issues/$NUMBER/comments?per_page=100&page=$page")
            id=$(jq -r "$ours | .[0].id // empty" <<<"$comments")
            if [ -n "$id" ] || [ "$(jq length <<<"$comments")" -lt 100 ]; then break; fi
          done

          request=(POST "issues/$NUMBER/comments")
          if [ -n "$id" ]; then request=(PATCH "issues/comments/$id"); fi
          base64 -d <<<"$COMMENT" | gunzip | jq -Rs '{body: .}' | api "${request[@]}" --json @- --output /dev/null
