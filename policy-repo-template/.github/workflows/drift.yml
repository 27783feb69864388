# Fails when the live release is not the head of main. It does nothing until the variable LIMEN_PROXY is set.
name: Limen drift

on:
  schedule:
    - cron: "23 * * * *"
  workflow_dispatch:

permissions: {}

env:
  LIMEN_PROXY: ${{ vars.LIMEN_PROXY }}
  LIMEN_CA_PIN: ${{ vars.LIMEN_CA_PIN }}

jobs:
  drift:
    if: ${{ vars.LIMEN_PROXY != '' }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v5
      - name: Install Limen
        env:
          LIMEN_URL: ${{ vars.LIMEN_URL }}
        run: |
          bash ci/install.sh "$RUNNER_TEMP/limen"
          echo "$RUNNER_TEMP/limen" >>"$GITHUB_PATH"
      - name: Compare
        run: bash ci/drift.sh
