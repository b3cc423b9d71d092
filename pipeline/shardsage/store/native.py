"""What kernels need from the machine and Numba does not offer: addresses, prefetch and half-width floats.

A kernel reads many mapped files in one call through `bases`, an array with each part's address.
NumPy has no bfloat16 or float8 and Numba no float16, so those travel as integers.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from shardsage.store.half import from_half, to_half
from shardsage.store.kernel_cache import KernelCache

Array = np.ndarray

HALF = np.uint16
BFLOAT = np.int16
QUARTER = np.int8  # 3 bits of exponent and 4 of fraction: up to ±31, within 1/32 of a value or 1/128
ARRAY_TYPES = {"fp32": np.float32, "bf16": BFLOAT}
CACHE_LINE = 64
CACHED_VALUES = 1 << 24  # a table of fewer stays in the processor's caches
_QUARTER_SCALE = 4096  # a QUARTER is the sign and bits 6 to 12 of the HALF that is this much smaller


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile on first use, keep the result on disk, and let other threads run meanwhile."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", fastmath={"contract"})
    dispatcher._cache = KernelCache(dispatcher)
    return dispatcher


def inline[F: Callable[..., Any]](function: F) -> F:
    """A helper that only kernels call."""
    return numba.njit(function, error_model="numpy", fastmath={"contract"}, forceinline=True)


@intrinsic
def at(_: Any, address: Any, like: Any) -> Any:
    """A pointer to `address`, to values of the array's or the scalar class's type."""
    pointer = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(types.int64, like), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Into the second cache, which takes more requests at once than the first. A bad address is ignored."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        i32 = cgutils.int32_t
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), i32(0), i32(2), i32(1)])
        return context.get_dummy_value()

    return types.void(types.int64), generate


@inline
def prefetch_bytes(start: int, length: int) -> None:
    for line in range(start & -CACHE_LINE, start + length, CACHE_LINE):
        prefetch(line)


@intrinsic
def times(_: Any, factor: Any, stored: Any) -> Any:
    """A float32 times the value of a float32, HALF, BFLOAT, QUARTER or uint8. With a float64, it is one too."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        (scale, value), i16 = args, ir.IntType(16)
        if stored == types.uint16:
            value = from_half(context, builder, value)
        elif stored == types.int8:  # a loop over a row scales the factor once
            bits = builder.and_(builder.shl(builder.sext(value, i16), i16(6)), i16(0x9FC0))
            scale, value = builder.fmul(scale, scale.type(_QUARTER_SCALE)), from_half(context, builder, bits)
        elif stored == types.int16:
            bits = builder.shl(builder.zext(value, cgutils.int32_t), cgutils.int32_t(16))
            value = builder.bitcast(bits, ir.FloatType())
        elif stored == types.uint8:
            value = builder.sitofp(builder.zext(value, cgutils.int32_t), ir.FloatType())
        return builder.fmul(scale, value)

    wide = types.float64 if stored == types.float64 else types.float32
    return wide(wide, stored), generate


@inline
def widen(stored: Any) -> Any:
    return times(np.float32(1), stored)


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
    """A float32 rounded to the nearest value of the array's type: float32, HALF, BFLOAT or QUARTER."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        i16, i32 = ir.IntType(16), cgutils.int32_t
        if like.dtype == types.uint16:
            return to_half(context, builder, args[0])
        if like.dtype == types.int8:
            small = builder.fmul(args[0], ir.FloatType()(1 / _QUARTER_SCALE))
            bits = to_half(context, builder, small)
            size = builder.lshr(builder.add(builder.and_(bits, i16(0x7FFF)), i16(32)), i16(6))
            size = builder.select(builder.icmp_unsigned(">", size, i16(127)), i16(127), size)
            sign = builder.and_(builder.lshr(bits, i16(8)), i16(128))
            return builder.trunc(builder.or_(sign, size), ir.IntType(8))
        if like.dtype == types.int16:
            bits = builder.bitcast(args[0], i32)
            odd = builder.and_(builder.lshr(bits, i32(16)), i32(1))  # ties go to even
            rounded = builder.add(builder.add(bits, i32(0x7FFF)), odd)
            return builder.trunc(builder.lshr(rounded, i32(16)), i16)
        return args[0]

    return like.dtype(types.float32, like), generate


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return types.float32(types.int32), generate


@intrinsic
def count_ones(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate


@intrinsic
def below(_: Any, bits: Any, bound: Any) -> Any:
    """Map 64 random bits onto [0, bound), keeping their order: ⌊bits · bound / 2^64⌋."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.int64(types.uint64, types.int64), generate
