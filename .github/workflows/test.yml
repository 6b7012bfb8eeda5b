name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
        shell: bash -el {0}

  # Neither job has the wider speech sets, so both check accuracy on readings that a test dependency ships.
  # The runners' adapters are Metal and DX12's WARP. The tests left out need PulseAudio, a pty or /proc.
  other:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install -e ".[test]"
      - run: wavo doctor
      - run: >-
          pytest -q -m "not portability" tests/backends/test_kernels.py tests/backends/test_native_kernels.py
          tests/backends/test_submissions.py
          tests/graph tests/nn tests/models tests/output tests/tokens tests/engine/test_batch.py
          tests/engine/test_scheduler.py tests/speech/test_accuracy.py
