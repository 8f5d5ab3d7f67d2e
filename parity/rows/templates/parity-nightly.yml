# Checks every target each night. The checkout is thrown away, so a new failure's finding goes into a pull request.
# That needs "Allow GitHub Actions to create and approve pull requests" in the repository's settings.
name: parity nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: parity-nightly

env:
  WORKSPACE: @WORKSPACE@
  # Anything that `pip install` takes: a git URL at a commit, a wheel's URL, or a path in this repository.
  PARITY_REQUIREMENT: @REQUIREMENT@

jobs:
  run:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install parity
        run: pip install "${PARITY_REQUIREMENT:?set it at the top of this workflow}"
      # Build your engine here.
      - name: Run
        run: parity -C "$WORKSPACE" run --all --allow-known --require cpu --export "$RUNNER_TEMP/receipts"
      - name: Keep the receipts
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: parity-receipts
          path: ${{ runner.temp }}/receipts
          if-no-files-found: ignore

  # A job of its own, so that no engine under test runs beside a token that can write.
  propose:
    needs: run
    if: failure()
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: parity-receipts
          path: ${{ runner.temp }}/receipts
      - name: Install parity without torch
        run: |
          pip install --no-deps "${PARITY_REQUIREMENT:?set it at the top of this workflow}"
          pip install filelock msgspec numpy safetensors sqlite-utils typer
      - name: Propose the findings
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cd "$WORKSPACE"
          parity ingest "$RUNNER_TEMP/receipts/fail" || [ $? -eq 1 ]
          git add findings
          if git diff --cached --quiet; then exit 0; fi
          # The same failure has the same folder each night, so it gets one pull request.
          branch="parity-findings-$(git diff --cached --name-only --relative | cut -d/ -f2 | sort -u | sha256sum | cut -c1-10)"
          if ! git ls-remote --exit-code --heads origin "$branch"; then
            git -c user.name=parity -c user.email=parity@localhost commit -m "Record the nightly run's findings"
            git push origin "HEAD:refs/heads/$branch"
          fi
          # An earlier night may have pushed the branch and then failed to open its pull request.
          opened=$(gh pr list --head "$branch" --state all --json number --jq '.[].number')
          if [ -n "$opened" ]; then exit 0; fi
          gh pr create --head "$branch" --title "Record the nightly run's findings" \
            --body "Each row stays failing until a reviewed diagnosis lands. Run \`parity status\` on this branch.
          If no checks have started, close and reopen this pull request."
