# Checks every target each night, and brings all runners' receipts together in one status.
# The checkouts are thrown away, so new findings, and the closings of fixed ones, go into pull requests.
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
  # Where parity comes from: a git URL at a commit, a wheel's URL, or a path in this repository that starts with a dot.
  PARITY_REQUIREMENT: @REQUIREMENT@

jobs:
  run:
    strategy:
      fail-fast: false
      matrix:
        # Add a line for each GPU runner. Its own Python environment must have a torch that fits its GPU.
        include:
          - { backend: cpu, runner: ubuntu-latest }
          # - { backend: cuda, runner: [self-hosted, cuda] }
          # - { backend: rocm, runner: [self-hosted, rocm] }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - if: matrix.backend == 'cpu'
        uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: .github/workflows/parity-nightly.yml
      - if: matrix.backend == 'cpu'
        uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: parity-weights-${{ hashFiles('**/models/*.toml') }}
          restore-keys: parity-weights-
      - name: Install the CPU build of torch
        if: matrix.backend == 'cpu'
        run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - name: Install parity
        run: |
          # A runner that is kept between jobs may have another parity with the same version number.
          pip install --force-reinstall --no-deps "${PARITY_REQUIREMENT:?set it at the top of this workflow}"
          pip install "$PARITY_REQUIREMENT"
          pip install "parity[images,quantized]" # adds these extras to the parity that is now installed
      # Build your engine here.
      - name: Run
        if: matrix.backend == 'cpu'
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # for gated models, if the repository has this secret
        run: parity -C "$WORKSPACE" run --all --allow-known --require cpu --export "$RUNNER_TEMP/receipts"
      - name: Run on the GPU
        if: matrix.backend != 'cpu'
        env:
          BACKEND: ${{ matrix.backend }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: parity -C "$WORKSPACE" run --all --allow-known --backend "$BACKEND" --require "$BACKEND" --export "$RUNNER_TEMP/receipts"
      - name: Keep the receipts
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: parity-receipts-${{ strategy.job-index }}
          path: ${{ runner.temp }}/receipts
          if-no-files-found: ignore
          overwrite: true

  # A job of its own, so that no engine under test runs beside a token that can write.
  propose:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v7
        with:
          pattern: parity-receipts-*
          merge-multiple: true
          path: ${{ runner.temp }}/receipts
      # Judging a pass again loads its engine's class. If an engine is a plug-in, install its package here too.
      - name: Install parity without torch
        run: |
          pip install filelock httpx jinja2 msgspec numpy psutil safetensors sqlite-utils typer
          pip install --no-deps "${PARITY_REQUIREMENT:?set it at the top of this workflow}"
      - name: Propose the findings
        env:
          GH_TOKEN: ${{ github.token }}
          RESULT: ${{ needs.run.result }}
        run: |
          cd "$WORKSPACE"
          if compgen -G "$RUNNER_TEMP/receipts/*/*.json" >/dev/null; then
            # 1 and 3 mean that some receipts are not passes. They are taken in all the same.
            parity ingest "$RUNNER_TEMP/receipts" || [[ $? == [13] ]]
          fi
          git add findings
          folders() { git diff --cached --name-only --relative "$@" | cut -d/ -f2 | sort -u; }
          closed=$(folders -G'"kind": "closing"')
          passed=$(comm -23 <(folders -G'"kind": "passed"') <(echo "$closed"))
          failed=$(comm -23 <(folders) <(printf '%s\n' "$closed" "$passed" | sort))

          # The same findings have the same folders each night, so they get one branch and one pull request.
          propose() {
            if [ -z "$2" ]; then return; fi
            branch="parity-$1-$(echo "$2" | sha256sum | cut -c1-10)"
            if ! git ls-remote --exit-code --heads origin "$branch"; then
              git reset -q
              for folder in $2; do git add "findings/$folder"; done
              commit=$(git -c user.name=parity -c user.email=parity@localhost commit-tree -p HEAD -m "$3" "$(git write-tree)")
              git push origin "$commit:refs/heads/$branch"
            fi
            # An earlier night may have pushed the branch and then failed to open its pull request.
            opened=$(gh pr list --head "$branch" --state all --json number --jq '.[].number')
            if [ -n "$opened" ]; then return; fi
            gh pr create --head "$branch" --base "$(git branch --show-current)" --title "$3" \
              --body "$4 If no checks have started, close and reopen this pull request."
          }
          propose closings "$closed" "Close the findings that the nightly run shows to be fixed" \
            "Until this is merged, each finding would excuse its bug if that came back."
          propose passes "$passed" "Record the nightly run's passes of targets with open findings" \
            "Until this is merged, each finding would excuse its bug if that came back."
          propose findings "$failed" "Record the nightly run's findings" \
            "Each row stays failing until a reviewed diagnosis lands. Run \`parity status\` on this branch."

          if [ "$RESULT" = failure ] && [ -z "$closed$passed$failed" ]; then
            message="A run failed, but left no new finding or closing to propose. Its log says what could not run."
            echo "::warning::$message"
            printf '> %s\n\n' "$message" >>"$GITHUB_STEP_SUMMARY"
          fi
      - name: Report one status
        if: ${{ !cancelled() }}
        run: parity -C "$WORKSPACE" report --html "$RUNNER_TEMP/report.html" --markdown - >>"$GITHUB_STEP_SUMMARY"
      - name: Keep the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: parity-report
          path: ${{ runner.temp }}/report.html
          overwrite: true
