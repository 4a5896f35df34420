// Scalar functions, sums over a block, and the quantising of activations.
#pragma once
#include "args.h"
#include "hardware.h"

DEVICE float minus_infinity() { return as_float(0xff800000); }

// The same steps as `exp` in strata-core/src/quant/arithmetic.rs, and so the same bits.
DEVICE float exact_exp(float x) {
    x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    float twos = round_even(x * 1.44269504f);
    float rest = fused(twos, 2.1219444e-4f, fused(twos, -355.0f / 512, x));
    float series = fused(fused(fused(1.0f / 5040, rest, 1.0f / 720), rest, 1.0f / 120), rest, 1.0f / 24);
    series = fused(fused(fused(fused(series, rest, 1.0f / 6), rest, 0.5f), rest, 1.0f), rest, 1.0f);
    return series * as_float((u32)((int)twos + 127) << 23);
}

DEVICE float sigmoid(float x) { return 1 / (1 + exact_exp(-x)); }
DEVICE float silu(float x) { return x / (1 + exact_exp(-x)); }

// A logarithm near 1 loses the small value that was added to it, so a series takes over there.
DEVICE float softplus(float x) {
    float e = exact_exp(x);
    return x > 20 ? x : e < 0.03f ? e * (1 - e * (0.5f - e * (1.0f / 3 - e * 0.25f))) : fast_log(1 + e);
}

DEVICE float inverse_rms(float squares, int count, float epsilon) { return 1 / square_root(squares / count + epsilon); }

// Unsigned numbers in the order of the floats. None is 0.
DEVICE u32 order_key(float value) {
    u32 bits = as_bits(value + 0.0f);
    return greater(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

template <class Reduce> DEVICE float block_reduce(float value, float neutral, Reduce reduce) {
    SHARED float of_warp[32];
    value = reduce(value);
    block_sync();
    if (lane_id() == 0) of_warp[warp_id()] = value;
    block_sync();
    return reduce(lane_id() < block_warps() ? of_warp[lane_id()] : neutral);
}

DEVICE float block_sum(float value) {
    return block_reduce(value, 0, [](float value) { return warp_sum(value); });
}

DEVICE float block_max(float value) {
    return block_reduce(value, minus_infinity(), [](float value) { return warp_max(value); });
}

// The sum of the earlier threads' values.
DEVICE int block_scan(int value) {
    SHARED int of_warp[32];
    int through = value;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int earlier = shuffle(through, (lane_id() - distance) & 31);
        if (lane_id() >= distance) through += earlier;
    }
    block_sync();
    if (lane_id() == 31) of_warp[warp_id()] = through;
    block_sync();
    return warp_sum(lane_id() < warp_id() ? of_warp[lane_id()] : 0) + through - value;
}

// A whole warp quantises one group, as docs/formats.md defines it.
template <class Index> DEVICE void store_codes(Activations out, Index index, float value) {
    float largest = as_float(warp_max(as_bits(value) & 0x7fffffff));
    int code = (int)round_even(value * (largest < 1e-30f ? 0 : 127 / largest));
    int sum = warp_sum(code);
    out.codes[index] = code;
    if (lane_id() == 0) out.scales[index >> 5] = {largest / 127, (float)sum};
}

// Stores whichever forms `out` has. With codes, a whole warp stores one group.
template <class Index> DEVICE void store_activation(Activations out, Index index, float value) {
    if (out.values) out.values[index] = value;
    if (out.halves) out.halves[index] = float_to_half(value);
    if (out.codes) store_codes(out, index, value);
}

DEVICE float branch_factor(const Branch& branch, int row, int stream) {
    return branch.factors ? branch.factors[row * branch.streams + stream] : branch.constant;
}
