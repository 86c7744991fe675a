#!/bin/bash
# on.sh NUMBER COMMAND...: runs a command on that node.
set -euo pipefail
exec nsenter --target "$(<"$STATE/node-$1/pid")" --net --mount --pid --uts "${@:2}"
