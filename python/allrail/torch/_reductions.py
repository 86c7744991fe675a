"""PyTorch's reductions in allrail's terms."""

import torch
from torch.distributed import ReduceOp

from allrail import InvalidError, Op
from allrail.torch._buffers import NUMERIC_DTYPES, Values
from allrail.torch._staging.chain import Chain
from allrail.torch._versions import factor_of

# By number, since hashing one of PyTorch's enums takes a microsecond.
_OPS: dict[int, Op] = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "mean",
    ReduceOp.PRODUCT.value: "product",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "and",
    ReduceOp.BOR.value: "or",
    ReduceOp.BXOR.value: "xor",
}
_SUM = ReduceOp.SUM


def op_of(reduction: ReduceOp | ReduceOp.RedOpType) -> Op | None:
    # One comparison takes a third as long as finding the number.
    return "sum" if reduction == _SUM else _OPS.get(_number(reduction))


def _number(reduction: ReduceOp | ReduceOp.RedOpType) -> int:
    return int(reduction.op)  # type: ignore[union-attr]


def checked_op(reduction: ReduceOp | ReduceOp.RedOpType, dtype: torch.dtype) -> Op:
    if dtype not in NUMERIC_DTYPES:
        raise InvalidError(f"allrail can move tensors of {dtype}, but not reduce them")
    if op := op_of(reduction):
        return op
    if not isinstance(reduction, ReduceOp) or _number(reduction) != ReduceOp.PREMUL_SUM.value:
        raise InvalidError("allrail does not know this reduction")
    if not dtype.is_floating_point:
        raise InvalidError(f"PREMUL_SUM needs floating-point tensors, but got {dtype}")
    return "sum"


def prepare(reduction: ReduceOp | ReduceOp.RedOpType, values: Values) -> tuple[Op, Values]:
    """The op, and what this rank contributes: `values`, or those scaled for `PREMUL_SUM`."""
    op = checked_op(reduction, values.dtype)
    if op_of(reduction):
        return op, values
    factor = factor_of(reduction)
    if isinstance(values, Chain):
        return op, Chain(values.tensors, values.dtype, factor)
    return op, values.detach() * float(factor)
