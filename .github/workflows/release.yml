# Builds and tests a release for each tag such as v0.1.0, and attaches it to a draft on GitHub.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    defaults:
      run:
        # A login shell, which has micromamba's environment.
        shell: bash -leo pipefail {0}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # The tests have pip clone this checkout, which never ends if it is shallow.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: release
          create-args: just
          condarc: "channels: [conda-forge]"
      - name: Install tools
        run: |
          rustup default 1.95
          sudo apt-get update
          sudo apt-get install -y buildah cmake libclang-dev pkg-config qemu-user debootstrap debian-archive-keyring
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          # The image with PyTorch needs the room.
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid -p allrail | sed 's/.*[#@]//')"
      - run: just release
      - run: just test-release
      - name: Make a draft
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          # GitHub takes files of up to 2 GiB, and PyTorch's image is larger.
          rm target/dist/allrail-pytorch-*-image.tar
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file CHANGELOG.md target/dist/*
