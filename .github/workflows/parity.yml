# Blocks unreviewed changes to goldens, pins and limits, then checks every target that can run here.
# Make both jobs required checks, and require the code owners' review: the guard cannot guard its own caller.
name: parity

on:
  pull_request:
  merge_group:
  push:
    branches: [main, master]

permissions:
  contents: read

env:
  WORKSPACE: "."
  # Where parity comes from: a git URL at a commit, a wheel's URL, or a path in this repository that starts with a dot.
  PARITY_REQUIREMENT: "."

jobs:
  guard:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    env:
      BASE: ${{ github.event.pull_request.base.ref && format('origin/{0}', github.event.pull_request.base.ref) || github.event.merge_group.base_sha || github.event.before }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # A change must not supply the code that judges it, so both the requirement and its files come from the base.
      - name: Install the base's parity without torch
        run: |
          # A branch's first push has no commit before it.
          if [ "$BASE" = 0000000000000000000000000000000000000000 ]; then BASE=HEAD; fi
          base=$(git rev-parse --verify "$BASE^{commit}")
          agreed=$(git grep -h '^ *PARITY_REQUIREMENT:' "$base" -- .github/workflows/parity.yml |
            sed -nE "1s/^[^:]*: *[\"']?([^\"'\r]*).*/\1/p")
          requirement=${agreed:-${PARITY_REQUIREMENT:?set it at the top of this workflow}}
          if [ "${requirement#.}" != "$requirement" ]; then
            if [ -n "$(git ls-tree "$base" -- "$requirement")" ]; then
              mkdir "$RUNNER_TEMP/base"
              git --work-tree "$RUNNER_TEMP/base" restore --source "$base" -- "$requirement"
              requirement=$RUNNER_TEMP/base/$requirement
            elif [ -n "$agreed" ]; then
              echo "::error::The base branch lacks $agreed. An administrator must merge it past this check."
              exit 1
            else
              echo "::warning::This change brings parity in, so this once it is guarded by its own copy."
            fi
          fi
          pip install filelock msgspec numpy safetensors typer
          pip install --no-deps "$requirement"
      - name: Guard
        run: |
          if [ "$BASE" = 0000000000000000000000000000000000000000 ]; then BASE=HEAD; fi
          parity -C "$WORKSPACE" guard --base "$BASE"

  run:
    needs: guard
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: .github/workflows/parity.yml
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: parity-weights-${{ hashFiles('**/models/*.toml') }}
          restore-keys: parity-weights-
      - name: Install the CPU build of torch
        run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - name: Install parity
        run: |
          pip install "${PARITY_REQUIREMENT:?set it at the top of this workflow}"
          pip install "parity[images,quantized]" # adds these extras to the parity that is now installed
      # Build your engine here.
      - name: Run
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # for gated models, if the repository has this secret
        run: parity -C "$WORKSPACE" run --all --allow-known --require cpu --export "$RUNNER_TEMP/receipts"
      - name: Keep the receipts
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: parity-receipts
          path: ${{ runner.temp }}/receipts
          if-no-files-found: ignore
          overwrite: true
