"""PyTorch's reductions in allrail's terms."""

from torch import Tensor
from torch.distributed import ReduceOp

from allrail import InvalidError, Op
from allrail.torch._buffers import NUMERIC_DTYPES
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


def prepare(reduction: ReduceOp | ReduceOp.RedOpType, values: Tensor) -> tuple[Op, Tensor]:
    """The op, and what this rank contributes: `values`, or a scaled copy for `PREMUL_SUM`."""
    if values.dtype not in NUMERIC_DTYPES:
        raise InvalidError(f"allrail can move tensors of {values.dtype}, but not reduce them")
    if op := op_of(reduction):
        return op, values
    if not isinstance(reduction, ReduceOp) or _number(reduction) != ReduceOp.PREMUL_SUM.value:
        raise InvalidError("allrail does not know this reduction")
    if not values.is_floating_point():
        raise InvalidError(f"PREMUL_SUM needs floating-point tensors, but got {values.dtype}")
    factor = factor_of(reduction)
    return "sum", values.detach() * (factor.item() if isinstance(factor, Tensor) else factor)
