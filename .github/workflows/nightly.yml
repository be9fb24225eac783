name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

concurrency: ${{ github.workflow }}-${{ github.ref }}

env:
  # Hosted runners have little disk, so they take PyTorch's CPU wheels.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  matrix:
    name: Read ci/jobs.toml
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
    outputs:
      sessions: ${{ steps.table.outputs.sessions }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - id: table
        run: |
          sessions=$(python3 ci/job_table.py nightly)
          echo "sessions=$sessions" >> "$GITHUB_OUTPUT"

  session:
    name: ${{ matrix.session }}
    needs: matrix
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.matrix.outputs.sessions) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: ci/requirements.txt
      - run: pip install --constraint ci/requirements.txt nox
      - run: nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: ${{ !cancelled() && hashFiles('reports/**') != '' }}
        with:
          name: session-${{ matrix.session }}
          path: reports/
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true

  newest-python:
    name: tests on the newest Python
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.14"
      - run: pip install --constraint ci/requirements.txt nox
      - run: nox -s tests

  # An early warning. The gate does not wait for it.
  newest-packages:
    name: tests on the newest packages
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    continue-on-error: true
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - run: pip install --constraint ci/requirements.txt nox
      - run: nox -s newest

  # It always runs, so that a shard that never started is named as missing.
  gate:
    name: Nightly gate
    needs: [matrix, session, newest-python]
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: ci/requirements.txt
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          pattern: session-*
          path: artifacts
          merge-multiple: true
      - run: pip install --constraint ci/requirements.txt nox
      - run: nox -s nightly_merge -- --from artifacts
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: ${{ !cancelled() }}
        with:
          name: merged
          path: reports/
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true
      - name: Every session passed
        if: always()
        run: test "$RESULTS" = "success success"
        env:
          RESULTS: ${{ needs.session.result }} ${{ needs.newest-python.result }}
