#!/bin/bash
# Makes the images localhost/allrail-base and localhost/allrail-rust, for a machine that reaches no
# registry. They have this machine's certificates and Rust, so do not publish what is built on them.
set -euo pipefail
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
unshare --mount debootstrap --variant=minbase --include=ca-certificates bookworm "$root" >/dev/null
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs"
echo 'Acquire::Check-Valid-Until "false";' >"$root/etc/apt/apt.conf.d/99mirror"

container=$(buildah from scratch)
buildah copy --quiet "$container" "$root" /
buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit --quiet "$container" localhost/allrail-base
buildah run --isolation chroot "$container" -- \
  sh -c 'apt-get update -qq && apt-get install -y -qq --no-install-recommends gcc g++ libc6-dev make' >/dev/null
for folder in bin lib; do buildah copy --quiet "$container" "$(rustc --print sysroot)/$folder" /usr/local/$folder; done
buildah commit --quiet --rm "$container" localhost/allrail-rust
