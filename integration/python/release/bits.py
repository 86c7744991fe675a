"""A rank that prints its processor, and the hash of each reduction of inputs that round badly."""

import hashlib
import platform

import numpy

import allrail

FLOATS = ["float16", "float32", "float64"]


def inputs(rank, dtype, count):
    random = numpy.random.default_rng([rank, count])
    if dtype.startswith("complex"):
        part = f"float{int(dtype.removeprefix('complex')) // 2}"
        return inputs(rank, part, 2 * count).view(dtype)
    values = numpy.frombuffer(random.bytes(count * numpy.dtype(dtype).itemsize), dtype).copy()
    if dtype in FLOATS:
        # Any bits in a quarter of the places, and numbers of like size in most of the others.
        values[count // 4 :] = random.integers(-(2**40), 2**40, count - count // 4) / 2**38
        tiny = numpy.finfo(dtype).smallest_subnormal
        values[:6] = numpy.roll([numpy.inf, -numpy.inf, 0.0, -0.0, tiny, -tiny], rank)
    return values


def show(case, values):
    print(case.replace(" ", "/"), hashlib.sha256(values.tobytes()).hexdigest())


with allrail.connect() as world:
    print("processor", platform.machine())
    for count in (37, 100_003):
        for dtype in [*FLOATS, "complex64", "complex128", "int8", "int32", "uint64"]:
            ops = ["sum", "product"] + ([] if "complex" in dtype else ["mean", "min", "max"])
            for op in ops:
                values = inputs(world.rank, dtype, count)
                world.all_reduce(values, op)
                show(f"{count} {dtype} {op}", values)
        for compression in ("bf16", "int8"):
            values = inputs(world.rank, "float32", count)
            world.with_compression(compression).all_reduce(values)
            show(f"{count} {compression}", values)
