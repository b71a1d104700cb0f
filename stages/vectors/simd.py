"""Whole rows of a matrix as values in a Numba kernel: `store(table, i, load(table, i) + gain * row)`.

A loop over a row of unknown width pays for alias checks, remainders and a trip through memory at every step. Here the
width is part of the type, so a row is a few vector registers, and LLVM fits them to the processor at hand.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
"""Numbers in a cache line, and in an AVX-512 register."""
_FLOAT, _INDEX = ir.FloatType(), ir.IntType(32)
_LINE = ir.VectorType(_FLOAT, LANES)
_FUSED = ("contract",)

intrinsic: Any = extending.intrinsic  # whose annotations do not drop the first parameter, as it does

Table = tuple[np.ndarray, tuple[int, ...]]
"""A matrix, and a tuple as long as a row is in cache lines, which puts that length in the type that Numba sees."""


def new_table(rows: int, width: int) -> Table:
    """Zeros. Each row is padded to whole cache lines, and starts at one."""
    lines = -(-width // LANES)
    spare = np.zeros((rows * lines + 1) * LANES, np.float32)
    start = -spare.ctypes.data // spare.itemsize % LANES
    return spare[start : start + rows * lines * LANES].reshape(rows, lines * LANES), (0,) * lines


def kernel(function: Callable) -> Callable:
    """Compiled to run without the GIL, and cached in the package's folder or the user's if either is writable."""
    compile_ = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        return compile_(function, cache=True)
    except RuntimeError:
        return compile_(function)


class Row(types.Type):
    def __init__(self, lines: int) -> None:
        self.lines = lines
        super().__init__(f"Row{lines}")


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: Row) -> None:
        super().__init__(manager, row, ir.ArrayType(_LINE, row.lines))


def _addresses(context: Any, builder: Any, signature: Any, arguments: Any) -> list:
    """Of the lines of a row, given a table and an index as the first two arguments."""
    matrix_type, lines = signature.args[0]
    matrix = context.make_array(matrix_type)(context, builder, builder.extract_value(arguments[0], 0))
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    start = builder.gep(builder.bitcast(matrix.data, _LINE.as_pointer()), [builder.mul(index, index.type(len(lines)))])
    return [builder.gep(start, [_INDEX(line)]) for line in range(len(lines))]


def _call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments, **flags)


@intrinsic
def load(typing: Any, table: Any, index: Any) -> tuple:
    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return cgutils.pack_array(builder, [builder.load(at, align=4) for at in _addresses(context, builder, *call)])

    return Row(len(table[1]))(table, index), emit


@intrinsic
def store(typing: Any, table: Any, index: Any, row: Any) -> tuple:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for line, at in enumerate(_addresses(context, builder, signature, arguments)):
            builder.store(builder.extract_value(arguments[2], line), at, align=4)

    return types.void(table, index, Row(len(table[1]))), emit


@intrinsic
def prefetch(typing: Any, table: Any, index: Any) -> tuple:
    """Start to fetch a row that will soon be changed."""

    def emit(context: Any, builder: Any, *call: Any) -> None:
        for at in _addresses(context, builder, *call):
            for_writing, every_cache, data = _INDEX(1), _INDEX(3), _INDEX(1)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), at, for_writing, every_cache, data)

    return types.void(table, index), emit


@intrinsic
def zeros(typing: Any, table: Any) -> tuple:
    return Row(len(table[1]))(table), lambda *_: ir.ArrayType(_LINE, len(table[1]))(None)


@intrinsic
def total(typing: Any, row: Any) -> tuple:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = reduce(partial(builder.fadd, flags=_FUSED), cgutils.unpack_tuple(builder, arguments[0]))
        return _call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", _FLOAT, _FLOAT(-0.0), line, fastmath=("reassoc",))

    return types.float32(row), emit


@intrinsic
def inverse_root(typing: Any, row: Any) -> tuple:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lines = cgutils.unpack_tuple(builder, arguments[0])
        roots = [_call(builder, f"llvm.sqrt.v{LANES}f32", _LINE, line, fastmath=("fast",)) for line in lines]
        return cgutils.pack_array(builder, [builder.fdiv(_LINE(1.0), root, flags=("fast",)) for root in roots])

    return row(row), emit


def _define(operation: Callable, instruction: str) -> None:
    """Between two rows, or a number and a row."""

    @type_callable(operation)
    def _(context: Any) -> Callable:
        return lambda left, right: right if isinstance(right, Row) and left in (right, *types.real_domain) else None

    @lower_builtin(operation, Row, Row)
    @lower_builtin(operation, types.Float, Row)
    def _(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rights = cgutils.unpack_tuple(builder, arguments[1])
        if isinstance(signature.args[0], Row):
            lefts = cgutils.unpack_tuple(builder, arguments[0])
        else:
            number = context.cast(builder, arguments[0], signature.args[0], types.float32)
            first = builder.insert_element(_LINE(None), number, _INDEX(0))
            lefts = [builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))] * len(rights)
        apply = partial(getattr(builder, instruction), flags=_FUSED)
        return cgutils.pack_array(builder, list(map(apply, lefts, rights, strict=True)))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
