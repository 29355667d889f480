name: newest

# An install from a git URL takes the newest torch that pyproject.toml allows. This takes the newest
# that there is, so a pass on a version above that bound is the reason to raise it.
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    if: github.event_name == 'workflow_dispatch' || !github.event.repository.fork
    runs-on: ubuntu-latest
    timeout-minutes: 120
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
      - run: python ci/run.py newest
