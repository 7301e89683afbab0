# A tag such as v0.1.0 publishes the packages, their sources and the image.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    # Debian 12's glibc is the oldest that the packages then run on.
    container: rust:1-bookworm
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Take the versions of Debian's packages whose source its mirrors have
        run: apt-get update && apt-get upgrade --yes
      - name: Make the packages
        shell: bash
        run: |
          git config --global --add safe.directory "$PWD"
          AENV_RELEASE_URL="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME" deploy/package
          if [ "$(target/release/aenv --version)" != "aenv ${GITHUB_REF_NAME#v}" ]; then
            echo "The tag is not the version in Cargo.toml." >&2
            exit 1
          fi
          deploy/sources
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/packages

  publish:
    needs: packages
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: packages
          path: target/packages
      - name: Install the tarball, and fork a sandbox with it
        run: |
          sudo env AENV_RELEASE_URL="file://$PWD/target/packages" sh target/packages/install.sh
          sudo aenv doctor --backend container
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker build --file deploy/Dockerfile --build-arg PACKAGES=ready --tag "$image" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker push "$image"
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md target/packages/*
