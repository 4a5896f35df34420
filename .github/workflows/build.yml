# Tests Strata on Linux and on Windows, and packs a release archive for each.
name: Build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test-linux:
    runs-on: ubuntu-latest
    container:
      image: rust:1.95-bookworm
      # Tests wait for the children of the programs that they end.
      options: --init
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Lint and test
        run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          .ci/run
      # Only a compiler on Linux can build it.
      - uses: actions/upload-artifact@v7
        with:
          name: simulator
          path: |
            target/simulator/sm_89/amdhip64_7.dll
            target/simulator/sm_89/sm_89
            target/simulator/gfx1201/gfx1201
          if-no-files-found: error
          retention-days: 1

  # An old Debian, because the archive needs the glibc that it was built with.
  pack-linux:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - name: Build the engine, and the kernels for every card
        run: |
          apt-get update && apt-get install -y --no-install-recommends clang-19 jq lld-19
          archs=$(jq -r '.architectures | keys | join(",")' kernels/architectures.json)
          cargo build --release --locked -p strata-setup -p strata-cli -p strata-capi
          target/release/strata-setup package --yes --binaries target/release --arch "$archs"
      - uses: actions/upload-artifact@v7
        with:
          name: linux
          path: strata-*.tar.gz
          if-no-files-found: error

  windows:
    needs: [test-linux, pack-linux]
    runs-on: windows-2025
    timeout-minutes: 90
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      TEST_MODELS: ${{ github.workspace }}\target\models
      TEST_WINDOWS_RELEASE: ${{ github.workspace }}\target\unpacked
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          name: simulator
          path: target/simulator
      - uses: actions/download-artifact@v8
        with:
          name: linux
          path: target/linux
      - name: Build with MSVC
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          cargo build --release --locked --workspace --all-targets
          target/release/strata-setup package --binaries target/release --out target/unpacked
      - name: Test
        run: |
          mkdir target/models
          target/release/strata-setup convert ibm-granite/granite-3.1-1b-a400m-instruct target/models/granite-q8_0.gguf --type q8_0
          mapfile -t names < <(grep -v '^#' scripts/windows/tests.txt)
          cargo test --release --locked --workspace --lib --test engine -- "${names[@]}"
          cargo test --release --locked --workspace --test setup
      # Both systems load the same kernels.
      - name: Pack
        run: |
          tar -xf target/linux/*.tar.gz -C target/unpacked --strip-components 1 --wildcards '*/lib/strata/kernels'
          target/unpacked/bin/strata-setup package
      - uses: actions/upload-artifact@v7
        with:
          name: windows
          path: strata-*.zip
          if-no-files-found: error
