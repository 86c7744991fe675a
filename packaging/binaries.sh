#!/bin/bash
# binaries.sh PROCESSOR FOLDER: builds the wheel and the command's tarball, with RDMA, for glibc 2.28.
# It needs maturin, zig and Rust's standard library for that processor.
set -euo pipefail
cd "$(dirname "$0")/.."
triple=$1-unknown-linux-gnu
dist=$(realpath "$2")
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
version=$(cargo pkgid -p allrail | sed 's/.*[#@]//')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# ibverbs-sys asks the linker for libibverbs, but allrail takes nothing from it until it runs.
mkdir -p "$target/no-verbs"
python3 -m ziglang cc -target "$1-linux-gnu" -shared -x c /dev/null -o "$target/no-verbs/libibverbs.so"
# A panic names its source file, which is not to show this machine's folders.
flags=("-L$target/no-verbs" "--remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo" "--remap-path-prefix=$target=target")
CARGO_ENCODED_RUSTFLAGS=$(IFS=$'\x1f' && echo "${flags[*]}")
export CARGO_TARGET_DIR=$target CMAKE=$PWD/packaging/cmake.sh CARGO_ENCODED_RUSTFLAGS

build=(maturin build --locked --release --strip --ignore-rust-version --zig --target "$triple"
  --compatibility manylinux_2_28)
"${build[@]}" --features extension,rdma --out "$dist"
# As a wheel too, so that maturin links and checks it in the same way.
(cd services/cli && "${build[@]}" --bindings bin --features rdma --out "$scratch")

name=allrail-$version-linux-$1
mkdir "$scratch/$name"
cp "$target/$triple/release/allrail" "$scratch/$name"
tar -C "$scratch" --owner=0 --group=0 -czf "$dist/$name.tar.gz" "$name"
