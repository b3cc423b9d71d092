"""LLVM code that converts between float32 and the bits of a float16.

On an x86 processor without F16C, LLVM would call library functions that Numba does not link.
"""

from typing import Any

from llvmlite import ir

_I16, _I32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00
_EXTRA_BITS = 13  # of fraction, that a float32 has
_EXTRA_BIAS = 127 - 15


def _has_instructions(context: Any) -> bool:
    triple, _, features = context.codegen().magic_tuple()
    return not triple.startswith("x86") or {"+f16c", "+avx"} <= set(features.split(","))


def from_half(context: Any, builder: Any, half: Any) -> Any:
    if _has_instructions(context):
        return builder.fpext(builder.bitcast(half, ir.HalfType()), _FLOAT)
    bits = builder.zext(half, _I32)
    size = builder.and_(bits, _I32(0x7FFF))
    shifted = builder.bitcast(builder.shl(size, _I32(_EXTRA_BITS)), _FLOAT)
    scaled = builder.bitcast(builder.fmul(shifted, _FLOAT(2.0**_EXTRA_BIAS)), _I32)
    special = builder.select(builder.icmp_unsigned(">=", size, _I32(_HALF_INFINITY)), _I32(_INFINITY), _I32(0))
    sign = builder.shl(builder.xor(bits, size), _I32(16))
    return builder.bitcast(builder.or_(builder.or_(scaled, special), sign), _FLOAT)


def to_half(context: Any, builder: Any, value: Any) -> Any:
    """The nearest, with ties to even."""
    if _has_instructions(context):
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    bits = builder.bitcast(value, _I32)
    size = builder.and_(bits, _I32(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, _I32(_EXTRA_BITS)), _I32(1))
    rounded = builder.add(builder.add(size, odd), _I32((1 << _EXTRA_BITS - 1) - 1 - (_EXTRA_BIAS << 23)))
    half = builder.lshr(rounded, _I32(_EXTRA_BITS))
    # Beside 0.5 a float32 moves in steps of 2^-24, as a subnormal float16 does.
    steps = builder.bitcast(builder.fadd(builder.bitcast(size, _FLOAT), _FLOAT(0.5)), _I32)
    for comparison, limit, result in (
        ("<", 127 - 14 << 23, builder.and_(steps, _I32(0x7FF))),
        (">=", 127 + 16 << 23, _I32(_HALF_INFINITY)),
        (">", _INFINITY, _I32(_HALF_NAN)),
    ):
        half = builder.select(builder.icmp_unsigned(comparison, size, _I32(limit)), result, half)
    return builder.trunc(builder.or_(half, builder.lshr(builder.xor(bits, size), _I32(16))), _I16)
