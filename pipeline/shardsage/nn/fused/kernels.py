"""Compiled steps of the forward and backward passes on a CPU, each one pass over memory."""

import numpy as np

from shardsage.store.hashing import mix
from shardsage.store.native import Array, float_from_bits, inline, kernel, narrow, widen

DROPOUT_HASH = (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35)
_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)


@kernel
def add_bias(values: Array, bias: Array, relu: bool) -> None:
    """In place, and then ReLU if asked."""
    floor = _ZERO if relu else np.float32(-np.inf)
    for i in range(len(values)):
        for j in range(values.shape[1]):
            value = widen(values[i, j]) + bias[j]
            values[i, j] = narrow(_ZERO if value < floor else value, values)


@kernel
def add_rows(values: Array, total: Array) -> None:
    """The gradient of a bias."""
    for i in range(len(values)):
        for j in range(len(total)):
            total[j] += widen(values[i, j])


@kernel
def nonzeros(rows: Array) -> tuple[Array, Array, Array]:
    """The offsets, columns and float32 values of a matrix in CSR form."""
    offsets = np.zeros(len(rows) + 1, np.int64)
    for i in range(len(rows)):
        count = 0
        for j in range(rows.shape[1]):
            count += rows[i, j] != 0
        offsets[i + 1] = offsets[i] + count
    columns, values = np.empty(offsets[-1] + 1, np.int64), np.empty(offsets[-1], np.float32)
    for i in range(len(rows)):
        filled = np.uint64(offsets[i])
        for j in range(rows.shape[1]):
            columns[filled] = j  # written always and kept sometimes, which takes no branch
            filled += np.uint64(rows[i, j] != 0)
        for place in range(offsets[i], offsets[i + 1]):
            values[place] = widen(rows[i, columns[place]])
    return offsets, columns[:-1], values


@kernel
def take_rows(
    values: Array, rows: Array, extras: Array, members: Array, out: Array, start: int, stop: int
) -> None:
    """out[i, start:stop] = values[rows[m], :width] and extras[m], for m = members[i]. Without one, 0."""
    first, width = np.uint64(start), np.uint64(stop - start - extras.shape[1])
    for i in range(len(out)):
        if i >= len(members) or members[i] < 0:
            out[i, start:stop] = 0
            continue
        source, row = values[rows[members[i]]], out[i]
        for j in range(width):
            row[first + j] = source[j]
        for j in range(np.uint64(extras.shape[1])):
            row[first + width + j] = narrow(extras[members[i], j], out)


@kernel
def add_rows_at(values: Array, start: int, stop: int, rows: Array, members: Array, out: Array) -> None:
    """The first of out[rows[m]] += values[i, start:stop], for each m = members[i] that is not -1."""
    first = np.uint64(start)
    for i in range(len(members)):
        if members[i] >= 0:
            source, row = values[i], out[rows[members[i]]]
            for j in range(np.uint64(stop - start)):
                row[j] = narrow(widen(row[j]) + widen(source[first + j]), out)


@kernel
def dropout_streams(keys: Array, rng_key: np.uint64) -> Array:
    """A row's mask depends on its node's key, not on the batch."""
    streams = np.empty(len(keys), np.uint32)
    for i in range(len(keys)):
        streams[i] = np.uint32(mix(keys[i] ^ rng_key))
    return streams


@kernel
def dropout(values: Array, streams: Array, rate: float, relu: bool) -> None:
    """In place, after ReLU if asked."""
    threshold, scale = np.uint32(rate * 2**32), np.float32(1 / (1 - rate))
    floor = _ZERO if relu else np.float32(-np.inf)
    for i in range(len(values)):
        stream = streams[i]
        for j in range(0 if rate else values.shape[1]):
            values[i, j] = 0 if widen(values[i, j]) < floor else values[i, j]
        for j in range(values.shape[1] if rate else 0):
            # A 32-bit hash, since processors multiply eight or sixteen of those at once.
            bits = np.uint32(stream + np.uint32(j) * np.uint32(DROPOUT_HASH[0]))
            bits = np.uint32((bits ^ bits >> np.uint32(16)) * np.uint32(DROPOUT_HASH[1]))
            bits = np.uint32((bits ^ bits >> np.uint32(13)) * np.uint32(DROPOUT_HASH[2]))
            value = widen(values[i, j])
            values[i, j] = narrow(_ZERO if (bits < threshold) | (value < floor) else value * scale, values)


@kernel
def dropout_backward(output: Array, grad: Array, rate: float, out: Array) -> None:
    scale = np.float32(1 / (1 - rate))
    for i in range(len(out)):
        for j in range(out.shape[1]):
            value = widen(grad[i, j]) * scale
            out[i, j] = narrow(value if widen(output[i, j]) != 0 else _ZERO, out)


@kernel
def sum_backward(
    own: Array,
    pooled: Array,
    offsets: Array,
    targets: Array,
    shares: Array,
    gate: Array,
    scale: float,
    out: Array,
) -> None:
    """out[s] = own[s] + Σ share · pooled[target] over the lists turned round: each source's targets.

    With a `gate`, which is the output of ReLU and dropout, their gradient is applied in the same pass.
    """
    total, factor = np.empty(out.shape[1], np.float32), np.float32(scale)
    for i in range(len(out)):
        for j in range(len(total)):
            total[j] = 0
        for j in range(len(total) if i < len(own) else 0):
            total[j] = widen(own[i, j])
        for edge in range(offsets[i], offsets[i + 1]):
            row, share = pooled[targets[edge]], shares[edge]
            for j in range(len(total)):
                total[j] += share * widen(row[j])
        for j in range(len(total) if len(gate) else 0):
            value = total[j] * factor
            total[j] = value if widen(gate[i, j]) != 0 else _ZERO
        for j in range(len(total)):
            out[i, j] = narrow(total[j], out)


@kernel
def max_pool_backward(
    winners: Array, grad: Array, sources: Array, weight: Array, d_sources: Array, d_weight: Array, d_bias: Array
) -> None:
    """Adds to the three gradients; `d_sources` may be empty."""
    for i in range(len(grad)):
        for j in range(grad.shape[1]):
            if winners[i, j] < 0:
                continue
            value, source, d_row = widen(grad[i, j]), sources[winners[i, j]], d_weight[j]
            d_bias[j] += value
            for k in range(len(source)):
                d_row[k] += value * widen(source[k])
            if len(d_sources):
                d_source, row = d_sources[winners[i, j]], weight[j]
                for k in range(len(row)):
                    d_source[k] += value * widen(row[k])


@inline
def _sigmoid(x: np.float32) -> np.float32:
    """To float32's precision, in a form that vectorises: exp(−x) = 2^n · exp(r) with |r| ≤ ½ ln 2."""
    power = min(max(-x * np.float32(1 / np.log(2)), np.float32(-100)), np.float32(100))
    whole = np.rint(power)
    r = (power - whole) * np.float32(np.log(2))
    series = np.float32(1 / 24) + r * (np.float32(1 / 120) + r * np.float32(1 / 720))
    series = _ONE + r * (_ONE + r * (np.float32(1 / 2) + r * (np.float32(1 / 6) + r * series)))
    return _ONE / (_ONE + series * float_from_bits(np.int32((np.int32(whole) + 127) << 23)))


@inline
def _tanh(x: np.float32) -> np.float32:
    return _TWO * _sigmoid(_TWO * x) - _ONE


@kernel
def lstm_step(
    gates: Array, projected: Array, sources: Array, before: Array, cell: Array, hidden: Array
) -> None:
    """One step of torch's LSTM. `gates` comes as W_hh·h and leaves as the activated (i, f, g, o)."""
    width = cell.shape[1]
    active = np.empty(4 * width, np.float32)
    enter, forget, value, leave = active[:width], active[width:], active[2 * width :], active[3 * width :]
    stretch = np.ones(4 * width, np.float32)  # tanh(x) = 2σ(2x) − 1
    stretch[2 * width : 3 * width] = 2
    for i in range(len(gates)):
        row = projected[sources[i]]
        for j in range(4 * width):
            active[j] = stretch[j] * _sigmoid(stretch[j] * (widen(gates[i, j]) + widen(row[j]))) + (
                _ONE - stretch[j]
            )
        for j in range(4 * width):
            gates[i, j] = narrow(active[j], gates)
        for j in range(width):
            cell[i, j] = forget[j] * before[i, j] + enter[j] * value[j]
        for j in range(width):
            hidden[i, j] = narrow(leave[j] * _tanh(cell[i, j]), hidden)


@kernel
def lstm_step_backward(
    gates: Array,
    sources: Array,
    before: Array,
    cell: Array,
    d_hidden: Array,
    d_cell: Array,
    d_projected: Array,
) -> None:
    """Turns `gates` into their gradients, steps `d_cell` back, and adds to `d_projected`."""
    width = cell.shape[1]
    active = np.empty(4 * width, np.float32)
    enter, forget, value, leave = active[:width], active[width:], active[2 * width :], active[3 * width :]
    d_state = np.empty(width, np.float32)
    for i in range(len(gates)):
        for j in range(4 * width):
            active[j] = widen(gates[i, j])
        for j in range(width):
            squashed, grad, o = _tanh(cell[i, j]), widen(d_hidden[i, j]), leave[j]
            d_state[j] = d_cell[i, j] + grad * o * (_ONE - squashed * squashed)
            leave[j] = grad * squashed * o * (_ONE - o)
        for j in range(width):
            f = forget[j]
            d_cell[i, j] = d_state[j] * f
            forget[j] = d_state[j] * before[i, j] * f * (_ONE - f)
        for j in range(width):
            e, g = enter[j], value[j]
            enter[j] = d_state[j] * g * e * (_ONE - e)
            value[j] = d_state[j] * e * (_ONE - g * g)
        row = d_projected[sources[i]]
        for j in range(4 * width):
            gates[i, j] = narrow(active[j], gates)
            row[j] += active[j]
