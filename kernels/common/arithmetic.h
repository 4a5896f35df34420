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

// The same steps as `Activation` in strata-core/src/quant/arithmetic.rs.
DEVICE float hidden_value(const HiddenActivation& activation, float gate, float up) {
    float logit = gate;
    if (activation.kind == GELU) logit = 1.5957692f * fused(gate, 0.044715f * (gate * gate), gate);
    if (activation.kind == CLAMPED_SWIGLU) {
        gate = lesser(gate, activation.limit);
        up = greater(lesser(up, activation.limit), -activation.limit) + 1;
        logit = activation.alpha * gate;
    }
    return gate / (1 + exact_exp(-logit)) * up;
}

// `cap * tanh(x / cap)`, in the steps of `soft_cap` there.
DEVICE float soft_capped(float x, float cap) { return cap * (2 * sigmoid(2 * x / cap) - 1); }

// For all but experts, whose bits must be the same on every device.
DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
DEVICE float fast_silu(float x) { return x * fast_sigmoid(x); }

template <class Value> DEVICE Floats4 four(Value value) { return {{value(0), value(1), value(2), value(3)}}; }
DEVICE Floats4 load_four(const float* first) { return *(const Floats4*)first; }
DEVICE float dot(Floats4 a, Floats4 b, float sum) {
    return fused(a.f[3], b.f[3], fused(a.f[2], b.f[2], fused(a.f[1], b.f[1], fused(a.f[0], b.f[0], sum))));
}

// A logarithm near 1 loses the small value that was added to it, so a series takes over there.
DEVICE float softplus(float x) {
    float e = exact_exp(x);
    return x > 20 ? x : e < 0.03f ? e * (1 - e * (0.5f - e * (1.0f / 3 - e * 0.25f))) : fast_log(1 + e);
}

// An integer sum that starts at these bits is, read as a float, 12,582,912 more than the integer. That saves converting
// it. No format's scale has so many bits that its product with that number would round.
constexpr int BIAS_BITS = 0x4b400000;
DEVICE float scale_biased(int sum, float scale) { return fused(as_float(sum), scale, -12582912.0f * scale); }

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

// Stores the value and its code, where `out` has them. With codes, a whole warp stores one group.
template <class Index> DEVICE void store_activation(Activations out, Index index, float value) {
    if (out.values) out.values[index] = value;
    if (out.codes) store_codes(out, index, value);
}

// The same for four values to a lane, and so a group to eight, and for halves, which get `half_factor` times the values.
// Lanes that are not `active` only keep the others company.
template <class Index>
DEVICE void store_activations(Activations out, Index index, Floats4 values, bool active, float half_factor = 1) {
    if (active && out.values) *(Floats4*)(out.values + index) = values;
    auto pair = [&](int k) { return (u64)pack_halves(values.f[k] * half_factor, values.f[k + 1] * half_factor); };
    if (active && out.halves) *(u64*)(out.halves + index) = pair(0) | pair(2) << 32;
    if (!out.codes) return;
    u32 bits = 0, codes = 0;
#pragma unroll
    for (int k = 0; k < 4; k++) bits = greater(bits, as_bits(values.f[k]) & 0x7fffffff);
#pragma unroll
    for (int mask = 1; mask < 8; mask *= 2) bits = greater(bits, shuffle_xor(bits, mask));
    float largest = as_float(bits), inverse = largest < 1e-30f ? 0 : 127 / largest;
#pragma unroll
    for (int k = 0; k < 4; k++) codes |= ((u32)(int)round_even(values.f[k] * inverse) & 255) << 8 * k;
    int sum = dot4(codes, 0x01010101, 0);
#pragma unroll
    for (int mask = 1; mask < 8; mask *= 2) sum += shuffle_xor(sum, mask);
    if (active) *(u32*)(out.codes + index) = codes;
    if (active && lane_id() % 8 == 0) out.scales[index >> 5] = {largest / 127, (float)sum};
}

DEVICE float branch_factor(const Branch& branch, int row, int stream) {
    return branch.factors ? branch.factors[row * branch.streams + stream] : branch.constant;
}

// A layer's part of a slot's recurrent state.
DEVICE float* state_of(const SlotMemory& memory, int slot) {
    return (float*)(in_global_memory(memory.states[slot]) + memory.offset);
}
