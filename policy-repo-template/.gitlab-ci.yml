# Validates each merge request, and keeps its plan in one comment. Set the CI/CD variable LIMEN_URL first.
# Once LIMEN_PROXY is set, it also applies the default branch and checks that it stays live; see README.md.
#
# A merge request's pipeline runs the merge request's own copy of this file, so it gets no token. The comment comes
# from a second pipeline, on the default branch, which only reads the merge request. To turn that on:
#   1. Add a pipeline trigger token, and a webhook for merge request events to
#      https://YOUR-GITLAB/api/v4/projects/PROJECT-ID/ref/main/trigger/pipeline?token=TRIGGER-TOKEN
#   2. Add a project access token (role Reporter, scope api) as the variable LIMEN_COMMENT_TOKEN:
#      protected, masked, and scoped to the environment `limen-comment`.

default:
  image: buildpack-deps:trixie-scm # bash, curl and git
  before_script:
    - command -v jq >/dev/null || { apt-get update -qq && apt-get install -y -qq jq; } >/dev/null
    - bin=$(mktemp -d) && export PATH="$bin:$PATH"

validate:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - bash ci/install.sh "$bin"
    - limen validate
    - git fetch --quiet origin "$CI_MERGE_REQUEST_DIFF_BASE_SHA"
    - limen plan --base "$CI_MERGE_REQUEST_DIFF_BASE_SHA"
    # This fails if the comment could not hold every sensitive change.
    - limen plan --base "$CI_MERGE_REQUEST_DIFF_BASE_SHA" --format markdown >/dev/null

# Reads the merge request's text, and has no token to write with. Its own is good only for the bot that plans.
plan:
  rules: &webhook
    - if: $CI_PIPELINE_SOURCE == "trigger" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  id_tokens: &token
    LIMEN_JWT:
      aud: limen:$LIMEN_CA_PIN
  script:
    - |
      event() { jq -er ".object_attributes.$1" "$TRIGGER_PAYLOAD"; }
      state=$(event state)
      if [ "$state" = opened ]; then
        bash ci/install.sh "$bin"
        # A live plan names people and their sessions, which is not for whoever can fork to ask about,
        # nor for the public to read.
        live=false
        if [ "$(event source_project_id) $(event target_branch)" = "$CI_PROJECT_ID $CI_DEFAULT_BRANCH" ]; then live=true; fi
        if [ "${CI_PROJECT_VISIBILITY:-}" = public ]; then live=false; fi
        # A mistake in a merge request is no failure of the default branch; the comment reports it.
        bash ci/review.sh "$(event target_branch)" "$(event last_commit.id)" human "$live" || test -s comment.md
      fi
  artifacts:
    paths: [comment.md]
    expire_in: 1 day

# Can write a comment, and has no checkout.
comment:
  rules: *webhook
  needs: [plan]
  resource_group: limen-comment
  environment:
    name: limen-comment
    action: access
  variables:
    GIT_STRATEGY: empty
  script:
    - |
      test -s comment.md || exit 0
      : "${LIMEN_COMMENT_TOKEN:?is not set; see the top of .gitlab-ci.yml}"
      api() {
        curl --fail --silent --show-error --max-time 60 --header "Authorization: Bearer $LIMEN_COMMENT_TOKEN" \
          --request "$1" "$CI_API_V4_URL/$2" "${@:3}"
      }
      number=$(jq -e '.object_attributes.iid | numbers' "$TRIGGER_PAYLOAD")
      request="projects/$CI_PROJECT_ID/merge_requests/$number"
      newest=$(api GET "$request" | jq -r .sha)
      if [ "$newest" != "$(jq -r .object_attributes.last_commit.id "$TRIGGER_PAYLOAD")" ]; then
        echo "A newer commit has been pushed; its pipeline posts the plan."
        exit 0
      fi

      # Anyone can write the marker, so the author must match too.
      me=$(api GET user | jq -e '.id | numbers')
      ours="map(select(.author.id == $me and (.body | startswith(\"<!-- limen-plan -->\"))))"
      for page in $(seq 100); do
        notes=$(api GET "$request/notes?sort=asc&per_page=100&page=$page")
        id=$(jq -r "$ours | .[0].id // empty" <<<"$notes")
        if [ -n "$id" ] || [ "$(jq length <<<"$notes")" -lt 100 ]; then break; fi
      done

      call=(POST "$request/notes")
      if [ -n "$id" ]; then call=(PUT "$request/notes/$id"); fi
      # GitLab would run a line that starts with a slash as a quick action.
      sed 's|^/| /|' comment.md | jq -Rs '{body: .}' | api "${call[@]}" --json @- --output /dev/null

# LIMEN_CI_KEY must be of the type File, protected, and scoped to this environment, or other jobs could read it.
apply:
  rules:
    - if: $LIMEN_PROXY && $CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  resource_group: limen-apply
  environment:
    name: limen-apply
  id_tokens: *token
  script:
    - bash ci/install.sh "$bin"
    - test -f "${LIMEN_CI_KEY:-}" || { echo "LIMEN_CI_KEY is not a variable of the type File; see README.md"; exit 1; }
    - bash ci/apply.sh <"$LIMEN_CI_KEY"

# Add a pipeline schedule for the default branch.
drift:
  rules:
    - if: $LIMEN_PROXY && $CI_PIPELINE_SOURCE == "schedule" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  id_tokens: *token
  script:
    - bash ci/install.sh "$bin"
    - bash ci/drift.sh
