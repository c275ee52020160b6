# The tests that download no model, on three systems. `.ci/run` has the whole suite.
name: Quick tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      HF_HUB_OFFLINE: "1"
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install, with the CPU build of torch
        run: |
          python -m pip install uv
          python -m uv pip install --system --torch-backend cpu -e '.[dev]'
      - name: Test
        run: >-
          python -m pytest
          tests/data/test_frames.py
          tests/data/test_splits.py
          tests/inference
          tests/packages/test_loading.py
          tests/scoring
          tests/serving/test_openai.py
          tests/system/test_install.py
          tests/system/test_windows.py
          tests/training/test_train.py
