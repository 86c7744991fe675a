#!/bin/bash
# image.sh FOLDER NAME [COMMAND AS JSON]: prints an archive of an image with one layer.
set -euo pipefail
parts=$(mktemp -d)
trap 'rm -rf "$parts"' EXIT
tar -C "$1" --owner=0 --group=0 --mode=a+rX -cf "$parts/layer.tar" .
digest=$(sha256sum "$parts/layer.tar" | cut -d' ' -f1)
cat >"$parts/config.json" <<END
{
  "architecture": "$(dpkg --print-architecture)", "os": "linux",
  "config": {"Env": ["PATH=/bin"], "Cmd": ${3:-[]}},
  "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}
}
END
echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$2\"], \"Layers\": [\"layer.tar\"]}]" >"$parts/manifest.json"
tar -C "$parts" -c manifest.json config.json layer.tar
