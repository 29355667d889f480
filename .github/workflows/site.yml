name: site

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages

jobs:
  publish:
    # To switch it on: in Settings > Pages choose the source "GitHub Actions", and then set the
    # repository variable PUBLISH_SITE to "true".
    if: vars.PUBLISH_SITE == 'true'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write  # for the branch that Colab opens
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python ci/run.py site --published-from "$GITHUB_REPOSITORY@$GITHUB_SHA"
      - name: Put the workbooks on a branch, since Colab opens only what is in a repository
        working-directory: site/workbooks
        env:
          GH_TOKEN: ${{ github.token }}
          GIT_DIR: ${{ runner.temp }}/workbooks.git
          GIT_WORK_TREE: .
        run: |
          git init --quiet --initial-branch colab-workbooks
          git config user.name "$GITHUB_ACTOR"
          git config user.email "$GITHUB_ACTOR@users.noreply.github.com"
          git config credential.helper '!gh auth git-credential'
          git add .
          git commit --quiet --message "Workbooks made from $GITHUB_SHA"
          git push --force "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" colab-workbooks
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site
      - id: deploy
        uses: actions/deploy-pages@v5
