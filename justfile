# Recipes that need programs from conda-forge install them here, with micromamba.
tools := env("XDG_CACHE_HOME", home_directory() / ".cache") / "allrail"
target := env("CARGO_TARGET_DIR", "target")
release := target / "release"
dist := target / "dist"
python := tools / "torch/bin/python"
fuzzers := "--manifest-path integration/fuzz/Cargo.toml"
share := 'GUEST_SHARE="$PWD:$(realpath "' + target + '"):' + tools + '"'
cluster := 'PATH="' + tools + '/k8s/bin:' + tools + '/observe/bin:$PATH" integration/kubernetes/cluster.sh'
# Runs a command in a network namespace of its own, where it reaches nothing and nobody reaches it.
offline := "unshare --net --uts sh -c 'hostname localhost && ip link set lo up && exec \"$@\"' sh"
with-torchft := 'PYTHONPATH="' + tools + '/torchft:integration/python/with_torchft" PATH="' + tools + '/torchft/bin:$PATH"'
export PIP_ROOT_USER_ACTION := "ignore"

# List the recipes
default:
    @just --list

# Run the tests that need only Rust
test:
    cargo test --locked

# Run the tests across network namespaces (needs root, iproute2 and nftables)
test-namespaces:
    cargo test --locked --test job -- --ignored hosts:: --skip hosts::slow --skip hosts::outages

# Test distant, slow and lossy networks, and outages (needs the same, and TAP devices)
test-networks:
    # These mostly wait, so many run at once.
    cargo test --locked --test job -- --ignored --test-threads 8 hosts::slow hosts::outages

# Test 128 ranks on busy cores, and 1,024 in the simulator
test-crowds:
    cargo test --locked --test simulator -- --ignored --nocapture large::
    cargo test --locked --test job -- --ignored --test-threads 1 crowds:: --skip soak

# Run random calls on 64 ranks and busy cores for this many seconds, over "auto" or "tcp"
soak seconds="1800" transport="auto":
    DURATION={{ quote(seconds) }} TRANSPORT={{ quote(transport) }} \
        cargo test --locked --release --test job -- --ignored --nocapture crowds::soak

# Test RDMA on Soft-RoCE in an emulated guest (needs the packages that .ci/run installs)
[positional-arguments]
test-rdma *filter:
    {{ share }} cargo test --locked --features rdma --test rdma \
        --config "target.'cfg(all())'.runner = '$PWD/integration/rdma/guest.sh'" -- --test-threads 1 "$@"

# Run the Python package over RDMA in that guest
test-rdma-python: (_wheel "dev" "extension,rdma")
    {{ share }} integration/rdma/guest.sh "{{ tools }}/torch/bin/allrail" run -n 2 -- \
        "{{ python }}" integration/rdma/registered.py

# Sum a tensor of the simulated accelerator over RDMA in that guest
test-rdma-device: (_wheel "dev" "extension,rdma")
    # The guest cannot write the device's library.
    PYTHONPATH=integration/python/torch/device "{{ python }}" -c "import simulated"
    {{ share }} integration/rdma/guest.sh "{{ python }}" integration/rdma/staged.py

# Simulate elastic jobs for a minute, and have real members killed 100 times
test-elastic:
    DURATION=60 cargo test --locked --test simulator elastic -- --nocapture
    cargo test --locked --test job -- --ignored --nocapture elastic::processes

# Test the shard store, with ranks that are killed at every step of a change
test-store:
    cargo test --locked --test job -- --include-ignored --nocapture store::

# Simulate this many elastic jobs
simulate seeds="100000":
    SEEDS={{ quote(seeds) }} cargo test --locked --release --test simulator elastic -- --nocapture

# Check that the simulator finds bugs that are planted in a copy of the source
test-planted:
    python3 integration/planted.py "{{ target }}"

# Fuzz the frame, handshake and profile parsers, each for this many seconds (needs a C++ compiler)
fuzz seconds="60":
    #!/bin/sh -eu
    export PATH="{{ tools }}/fuzz/bin:$PATH"
    command -v cargo-fuzz >/dev/null || cargo install --locked --debug --root "{{ tools }}/fuzz" cargo-fuzz
    for name in frame handshake profile; do
        mkdir -p integration/fuzz/corpus/$name
        [ $name != profile ] || cp crates/base/profile/fixtures/* integration/fuzz/corpus/profile
        # Sanitizers need a nightly compiler.
        cargo fuzz run --fuzz-dir integration/fuzz --sanitizer none $name -- \
            -max_total_time={{ quote(seconds) }} -timeout=10
    done

# Test the kernels and shared memory on emulated Arm (needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross)
test-arm: _arm
    PATH="{{ tools }}/arm/bin:$PATH" \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
        cargo test --locked --ignore-rust-version --target aarch64-unknown-linux-gnu --target-dir "{{ target }}/arm" \
        --lib -p allrail-reduce -p allrail-copy -p allrail-rail-shm

# Run the test with more than 2^31 elements (needs 13 GiB of memory)
test-large:
    cargo test --locked --test job -- --ignored ::large_

# Test the Python package, installed from a wheel
test-python: (_wheel "dev" "extension,rdma")
    "{{ python }}" -m pytest integration/python/core

# Test the PyTorch backend on the newest CPU build, with PyTorch's own suite too
test-pytorch: (_wheel "dev" "extension,rdma")
    "{{ python }}" -m pytest integration/python/torch
    "{{ python }}" integration/python/torch/pytorch_suite.py

# Test device tensors on a simulated accelerator (needs a C++ compiler)
test-device: (_wheel "dev" "extension,rdma")
    "{{ python }}" -m pytest integration/python/torch/device

# Run those tests on CUDA and race Gloo, with python3's own PyTorch. Given a wheel, this needs no Rust and no network.
test-gpu wheel="":
    {{ if wheel == "" { quote(just_executable()) + " _wheel release extension" } else { "" } }}
    integration/python/torch/device/on_gpu.sh {{ if wheel == "" { quote(target / "wheels/release") + "/*.whl" } else { quote(wheel) } }}

# Test the backend on other versions of PyTorch, from conda-forge or else from PyPI
[positional-arguments]
test-pytorch-versions *versions="2.7.1 2.8.0 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.15.0 2.16.0": (_wheel "dev" "extension,rdma")
    #!/bin/sh -eu
    for version in $*; do
        python="{{ tools }}/torch-$version/bin/python"
        case $version in
            2.11.* | 2.1[5-9].*) conda= pypi="torch==$version" ;;
            *) conda="pytorch-cpu=$version" pypi= ;;
        esac
        "{{ just_executable() }}" _install "torch-$version" "python>=3.11,<3.14" numpy pytest pip $conda
        "$python" -m pip install --quiet expecttest $pypi
        "$python" -m pip install --quiet --no-deps --force-reinstall "{{ target }}/wheels/dev"/*.whl
        "$python" -m pytest integration/python/torch
        "$python" -m pytest integration/python/torch/device
    done

# Compare losses with Gloo's under Hugging Face's libraries, Lightning, DeepSpeed and Ray Train (needs root and iproute2)
[positional-arguments]
test-frameworks *flags: (_wheel "dev" "extension,rdma") (_install "frameworks" "python=3.13" "pytorch-cpu=2.14.1" "pytest" "pip")
    "{{ tools }}/frameworks/bin/python" -m pip install --quiet --no-deps --force-reinstall "{{ target }}/wheels/dev"/*.whl
    "{{ tools }}/frameworks/bin/python" -m pip install --quiet transformers accelerate lightning deepspeed ninja "ray[train]"
    {{ offline }} "{{ tools }}/frameworks/bin/python" -m pytest integration/python/frameworks "$@"

# Run torchft's own tests on allrail, and its DDP, HSDP and DiLoCo with kills (needs root and iproute2)
[positional-arguments]
test-torchft *flags: (_wheel "dev" "extension,rdma") _torchft
    {{ with-torchft }} {{ offline }} "{{ python }}" -m pytest -p in_gloos_place "$@" --pyargs \
        torchft.checkpointing.pg_transport_test torchft.process_group_test \
        torchft.manager_integ_test torchft.local_sgd_integ_test test_collectives_that_gloo_lacks
    {{ with-torchft }} {{ offline }} "{{ python }}" -m pytest "$@" integration/python/with_torchft/test_kills.py

# Kill the members of a PyTorch job this many times, and compare its result with an undisturbed run's
test-kills kills="1000": (_wheel "dev" "extension,rdma")
    KILLS={{ quote(kills) }} "{{ python }}" -m pytest -s integration/python/torch/test_elastic_loader.py -k random_kills

# Test traces in Jaeger, metrics and alerts in Prometheus, and gRPC with grpcurl
test-observability: (_wheel "dev" "extension,rdma") _observe _prometheus
    PATH="{{ tools }}/observe/bin:{{ tools }}/prometheus/usr/bin:$PATH" \
        "{{ python }}" -m pytest integration/python/observability

# Test start-up under Slurm, torchrun and three MPIs, in private namespaces (needs root and iproute2)
[positional-arguments]
test-launchers *flags: _torch _mpi _slurm
    cargo build --locked --bin allrail
    integration/python/launchers/cluster.sh "{{ tools }}/slurm" "{{ python }}" -m pytest \
        integration/python/launchers --allrail "{{ target }}/debug/allrail" --tools "{{ tools }}" "$@"

# Test the operator on a Kubernetes of three nodes in private namespaces (needs root, and what .ci/run installs)
[positional-arguments]
test-k8s *flags: (_wheel "dev" "extension,rdma") _observe _kubernetes
    cargo build --locked --all-targets
    {{ cluster }} "{{ python }}" -m pytest --binaries "{{ target }}/debug" integration/python/kubernetes "$@"

# Build all that a release consists of in target/dist. With "debootstrap", the images need no registry.
release bases="registry": release-packages (release-images bases)

# Build the wheels, the source distribution, the command's tarballs and the chart (needs cmake and libclang)
release-packages: _release-tools _arm _kubernetes
    rm -rf "{{ dist }}" && mkdir -p "{{ dist }}"
    PATH="{{ tools }}/release/bin:$PATH" packaging/binaries.sh x86_64 "{{ dist }}"
    PATH="{{ tools }}/release/bin:{{ tools }}/arm/bin:$PATH" CARGO_TARGET_DIR="{{ target }}/arm" \
        packaging/binaries.sh aarch64 "{{ dist }}"
    "{{ tools }}/release/bin/maturin" sdist --out "{{ dist }}"
    "{{ tools }}/k8s/bin/helm" package services/operator/chart --destination "{{ dist }}"

# Build the Dockerfile's two images, as archives (needs root and buildah, and debootstrap if you ask for that)
release-images bases="registry":
    #!/bin/sh -eu
    case {{ quote(bases) }} in
        registry) set -- ;;
        debootstrap)
            packaging/bases.sh
            set -- --isolation chroot --build-arg BASE=localhost/allrail-base --build-arg RUST=localhost/allrail-rust ;;
        *) echo "the bases come from registry or debootstrap" >&2; exit 2 ;;
    esac
    version=$(cargo pkgid -p allrail | sed 's/.*[#@]//')
    mkdir -p "{{ dist }}"
    for stage in allrail pytorch; do
        name=$(echo "allrail-$stage" | sed 's/-allrail$//')
        archive="{{ dist }}/$name-$version-image.tar"
        buildah build --layers --file services/operator/Dockerfile --target $stage --tag "$name:$version" "$@" .
        rm -f "$archive"
        buildah push --quiet "$name:$version" "docker-archive:$archive:docker.io/library/$name:$version"
    done

# Install and run what `just release` has built, and check the workflow (needs root, qemu-user and debootstrap)
[positional-arguments]
test-release *flags: _release-tools _torch _kubernetes _arm-python
    PATH="{{ tools }}/release/bin:{{ tools }}/k8s/bin:$PATH" QEMU_LD_PREFIX="{{ tools }}/arm-python" \
        "{{ python }}" -m pytest integration/python/release --dist "{{ dist }}" "$@"

# Run the operator's tests on the images that `just release` has built, with Kubernetes' own timeouts
[positional-arguments]
test-images *flags: _observe _kubernetes
    NODE_GRACE=50s {{ cluster }} "{{ python }}" -m pytest --images "{{ dist }}" --slow integration/python/kubernetes "$@"

# Write the chart's CustomResourceDefinition from its Rust type
crd:
    cargo run --locked --quiet --bin allrail-operator crd > "{{ target }}/crd.json"
    mv "{{ target }}/crd.json" services/operator/chart/crds/collectivejobs.json

# Check formatting, lints, docs and types
lint: (_install "ruff" "ruff") _torch
    cargo fmt --all --check
    cargo clippy --locked --all-targets -- -D warnings
    cargo clippy --locked --all-targets --all-features -- -D warnings
    cargo fmt {{ fuzzers }} --check
    cargo clippy {{ fuzzers }} --locked --target-dir "{{ target }}" -- -D warnings
    RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps
    "{{ tools }}/ruff/bin/ruff" check
    "{{ tools }}/ruff/bin/ruff" format --check
    "{{ python }}" -m mypy

# Format all code
fmt: (_install "ruff" "ruff")
    cargo fmt --all
    cargo fmt {{ fuzzers }}
    "{{ tools }}/ruff/bin/ruff" format

# Race two ranks against Open MPI, MPICH, Intel MPI and Gloo, and draw the races with the MPIs
bench-peers: (bench-mpi "--save" (target / "race.json")) bench-pytorch
    "{{ python }}" integration/peers/plot.py "{{ target }}/race.json" "{{ target }}/race.png"

# Race against the MPIs, with any of --operation, --ranks, --transport and --rounds
[positional-arguments]
bench-mpi *flags: _mpi (_mpi-bench "mpi") (_mpi-bench "mpich")
    cargo build --locked --release --bin allrail
    python3 integration/peers/race.py --tools "{{ tools }}" --programs "{{ release }}" "$@"

# Race other types, modes, buffers and sizes against the default
bench-variants:
    cargo build --locked --release --bin allrail --bin call-mix
    "{{ release }}/allrail" run -n 2 --no-prefix "{{ release }}/call-mix"
    python3 integration/peers/variants.py "{{ release }}/allrail"

# Count the instructions of an 8-byte all-reduce through the public API (needs valgrind)
bench-instructions:
    cargo build --locked --release --bin allrail --bin call-mix
    python3 integration/peers/instructions.py "{{ release }}"

# Measure what the fixed order of float sums costs
bench-order:
    cargo build --locked --release --bin allrail
    python3 integration/peers/order.py "{{ release }}/allrail"

# Race small calls from NumPy against mpi4py
bench-numpy: (_wheel "release" "extension") _mpi
    "{{ python }}" -m pip install --quiet mpi4py
    "{{ python }}" integration/peers/race_numpy.py "{{ tools }}"

# Race DDP, FSDP2 and tensor-parallel generation against Gloo (downloads a model of 270 MB)
[positional-arguments]
bench-workloads *flags: (_wheel "release" "extension")
    "{{ python }}" -m pip install --quiet transformers
    "{{ python }}" integration/peers/race_workloads.py "$@"

# Race the PyTorch backend's collectives against Gloo's, and against doing nothing
bench-pytorch: (_wheel "release" "extension")
    "{{ python }}" integration/peers/race_torch.py

# Race all-reduce on the simulated accelerator against Gloo with whole copies
bench-device: (_wheel "release" "extension")
    TEST_DEVICE=sim PYTHONPATH=integration/python/torch/device "{{ python }}" integration/peers/race_device.py

# Measure striping over rate-limited rails, and failover (needs root and iproute2)
[positional-arguments]
bench-rails *flags: _torch
    cargo build --locked --release
    python3 integration/peers/rails.py --allrail "{{ release }}/allrail" --python "{{ python }}" "$@"

# Time compression's kernels, and race it against none over rate-limited links (needs root and iproute2)
bench-compression:
    cargo build --locked --release
    "{{ release }}/compression-speed"
    python3 integration/peers/compression.py "{{ release }}/allrail"

# Train a small model with and without compression, and draw its losses (needs the same)
bench-compressed-training: (_wheel "release" "extension")
    "{{ python }}" integration/peers/compressed_training.py "{{ target }}/compression.png"

# Race all-reduce over distant links against Gloo and a plain TCP stream (needs what test-networks does)
bench-wan: _torch
    cargo build --locked --release
    "{{ release }}/wan-speed" "{{ release }}/puppet" "{{ python }}" integration/peers/gloo_puppet.py

# Race the RDMA rail against ib_write_bw and ib_write_lat in the guest (needs perftest too)
bench-rdma:
    cargo build --locked --release --features rdma --bin allrail
    {{ share }} integration/rdma/guest.sh python3 integration/peers/rdma.py "{{ release }}/allrail"

# Measure one rank's processor time, how much of it is serial, and what a second thread gains
bench-cores:
    cargo build --locked --release --bin core-cost
    "{{ release }}/core-cost"

# Measure what the flight recorder and the export of every span cost
bench-tracing:
    cargo build --locked --release
    "{{ release }}/recorder-cost"
    python3 integration/peers/export.py "{{ release }}"

# Measure recovery from a kill, a job of 128 ranks, and the admission of thousands (needs iproute2)
bench-elastic:
    cargo build --locked --release
    python3 integration/peers/regroup.py "{{ release }}"

# Race training with a kill every 30 s against torchft and torchrun's restarts (needs root and iproute2)
[positional-arguments]
bench-recovery *flags: (_wheel "release" "extension") _torchft
    {{ with-torchft }} {{ offline }} "{{ python }}" integration/peers/race_recovery.py "$@"

# Race ElasticDataParallel's step against DDP's, also behind a slow link (needs the same)
bench-elastic-step: (_wheel "release" "extension")
    {{ offline }} "{{ python }}" integration/peers/race_elastic_step.py

# Measure the time from `kubectl scale` to the first all-reduce at the new size (needs what test-k8s does)
bench-k8s: _observe _kubernetes
    cargo build --locked --release --bins --examples
    {{ cluster }} "{{ python }}" -m pytest --binaries "{{ release }}" -s integration/python/kubernetes/bench_scale.py

# Race the shard store against plain files in this folder, and measure its lookups and memory
bench-store folder=target:
    cargo build --locked --release
    "{{ release }}/store-speed" {{ quote(folder) }}

# Measure memory, idle CPU and the time to notice a lost rank
bench-limits:
    cargo build --locked --release
    python3 integration/peers/limits.py "{{ release }}/puppet"

_wheel profile features: _torch
    rm -rf "{{ target }}/wheels/{{ profile }}"
    "{{ tools }}/torch/bin/maturin" build --locked --profile {{ profile }} --features {{ features }} \
        --out "{{ target }}/wheels/{{ profile }}"
    "{{ python }}" -m pip install --quiet --no-deps --force-reinstall "{{ target }}/wheels/{{ profile }}"/*.whl

_torch: (_install "torch" "python=3.13" "pytorch-cpu=2.14.1" "numpy" "pytest" "maturin" "pip" "mypy")
    "{{ python }}" -m pip install --quiet expecttest matplotlib

# In a folder of its own, since torchft cannot import the newest OpenTelemetry.
_torchft: _torch
    #!/bin/sh -eu
    [ ! -d "{{ tools }}/torchft/torchft" ] || exit 0
    "{{ python }}" -m pip install --quiet --target "{{ tools }}/torchft" --no-warn-conflicts \
        parameterized opentelemetry-exporter-otlp-proto-http==1.39.0
    "{{ python }}" -m pip install --quiet --target "{{ tools }}/torchft" --no-deps --upgrade torchft==0.2.0

_observe: _torch (_install "observe" "jaeger-all-in-one=1.31" "grpcurl")
    "{{ python }}" -m pip install --quiet opentelemetry-sdk opentelemetry-proto

# conda-forge has no newer standard library for Arm. Cargo.lock holds loom's `generator` back for it.
_arm: (_install "arm" "rust=1.94" "rust-std-aarch64-unknown-linux-gnu=1.94")

# Debian's Python for Arm, which is only unpacked.
_arm-python:
    #!/bin/sh -eu
    root="{{ tools }}/arm-python"
    [ ! -e "$root/unpacked" ] || exit 0
    debootstrap --download-only --arch=arm64 --variant=minbase --include=python3 bookworm "$root" >/dev/null
    for package in "$root"/var/cache/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
    touch "$root/unpacked"

_release-tools: (_install "release" "python=3.13" "pip" "actionlint" "docker-compose" "shellcheck")
    "{{ tools }}/release/bin/python" -m pip install --quiet maturin==1.17.3 ziglang==0.17.1 auditwheel

_mpi: (_install "mpi" "openmpi=5" "ucx" "ucc") (_install "mpich" "mpich=5") (_install "intel-mpi" "impi_rt")

# The new tags let LD_LIBRARY_PATH put Intel MPI in MPICH's place.
_mpi-bench name:
    mkdir -p "{{ release }}"
    cc -O3 integration/peers/mpi_bench.c -o "{{ release }}/{{ name }}-bench" -I"{{ tools }}/{{ name }}/include" \
        -L"{{ tools }}/{{ name }}/lib" -Wl,--enable-new-dtags,-rpath,"{{ tools }}/{{ name }}/lib" -lmpi

_kubernetes: (_install "k8s" "kubernetes-server=1.34.3" "kubernetes-client=1.34.3" "kubernetes-helm" "etcd=3.4.16" "coredns=1.8.4")

# Debian's has promtool. It is only unpacked, since installing it would start a server.
_prometheus:
    #!/bin/sh -eu
    mkdir -p "{{ tools }}/prometheus" && cd "{{ tools }}/prometheus"
    if [ ! -x usr/bin/promtool ]; then
        apt-get -qq download prometheus
        dpkg -x prometheus_*.deb .
    fi

# Only unpacked too. The links are those that installing would make.
_slurm:
    #!/bin/sh -eu
    mkdir -p "{{ tools }}/slurm" && cd "{{ tools }}/slurm"
    if [ ! -x usr/sbin/slurmstepd ]; then
        apt-get -qq download slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 libnuma1
        for package in *.deb; do dpkg -x "$package" . && rm "$package"; done
        for name in slurmctld slurmd slurmstepd; do [ -e usr/sbin/$name ] || ln -s $name-wlm usr/sbin/$name; done
    fi

[positional-arguments]
_install name *packages:
    #!/bin/sh -eu
    prefix="{{ tools }}/$1"
    shift
    if [ "$(cat "$prefix/packages" 2>/dev/null)" != "$*" ]; then
        rm -rf "$prefix"
        micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@"
        echo "$*" > "$prefix/packages"
    fi
