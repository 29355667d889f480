name: test

on:
  push:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      LECTURE_DEVICE: cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0  # a test runs the notebooks of the last release
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python ci/run.py test
      - run: python ci/run.py slow

  gpu:
    # Only code that someone with write access pushed here: never a pull request, never in a fork.
    # Set the repository variable GPU_RUNNER to "true" once a runner exists, or jobs would queue.
    if: >-
      (github.event_name == 'push' || github.event_name == 'workflow_dispatch')
      && !github.event.repository.fork && vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: python3 ci/run.py gpu
