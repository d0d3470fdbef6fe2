name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [test lint, test-targets, test-fleet, test-blackwell, test-images VARIANTS=cpu]
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make ${{ matrix.targets }}

  lint-images:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - run: make lint-images

  # Off until the repository variable REGISTRY is set, as HOST/OWNER.
  publish:
    if: github.event_name == 'push' && vars.REGISTRY != ''
    needs: test
    runs-on: ${{ vars.PUBLISH_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 120
    concurrency: publish-${{ github.ref }}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false, fetch-depth: 0}
      - name: Make room for the base image
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache
      # A full disk would otherwise show only late in the build, and may take the runner and its log with it.
      - name: Check the disk
        env:
          NEEDED_GB: ${{ vars.PUBLISH_DISK_GB || 35 }}
        run: |
          folder=$(docker info --format '{{.DockerRootDir}}')
          free_gb=$(df --block-size=1000000000 --output=avail "$folder" | tail -1 | tr -d ' ')
          echo "Docker has $free_gb GB free in $folder."
          [ "$free_gb" -ge "$NEEDED_GB" ] || {
            echo "::error::The GPU images need $NEEDED_GB GB. Name a larger runner in the variable PUBLISH_RUNNER."
            exit 1
          }
      - name: Log in
        env:
          ACCOUNT: ${{ vars.REGISTRY_USER || github.actor }}
          TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: printenv TOKEN | docker login "${REGISTRY%%/*}" --username "$ACCOUNT" --password-stdin
      - run: make push
