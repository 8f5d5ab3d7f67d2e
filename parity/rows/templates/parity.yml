# Blocks unreviewed changes to goldens, pins and limits, then checks every target that can run here.
# Make both jobs required checks, and protect this file with CODEOWNERS: the guard cannot guard its own caller.
name: parity

on:
  pull_request:
  merge_group:
  push:
    branches: [main, master]

permissions:
  contents: read

env:
  WORKSPACE: @WORKSPACE@
  # Anything that `pip install` takes: a git URL at a commit, a wheel's URL, or a path in this repository.
  PARITY_REQUIREMENT: @REQUIREMENT@

jobs:
  guard:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install parity without torch
        run: |
          pip install --no-deps "${PARITY_REQUIREMENT:?set it at the top of this workflow}"
          pip install filelock msgspec typer
      - name: Guard
        env:
          BASE: ${{ github.event.pull_request.base.ref && format('origin/{0}', github.event.pull_request.base.ref) || github.event.merge_group.base_sha || github.event.before }}
        run: |
          # A branch's first push has no commit before it.
          if [ "$BASE" = 0000000000000000000000000000000000000000 ]; then BASE=HEAD; fi
          parity -C "$WORKSPACE" guard --base "$BASE"

  run:
    needs: guard
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: parity-weights-${{ hashFiles('**/models/*.toml') }}
          restore-keys: parity-weights-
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
