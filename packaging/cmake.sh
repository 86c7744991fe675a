#!/bin/sh
# Stands in for cmake in a cross build. ibverbs-sys builds rdma-core only to get its headers, which
# are the same for all processors. So this configures it for this machine, and builds nothing.
[ "$1" != --build ] || exec ln -sfn build/include "$OUT_DIR/include"
exec cmake "$@" -DCMAKE_TOOLCHAIN_FILE= -DCMAKE_C_COMPILER=cc -DCMAKE_C_FLAGS= \
    -DENABLE_RESOLVE_NEIGH=0 -DNO_PYVERBS=1
