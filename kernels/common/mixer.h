// What the two sets of kernels for a window's mixer share. ../mix.cu has the idea.
#pragma once
#include "arithmetic.h"

// Four values of the residual once the branch has joined it.
DEVICE Floats4 residual_at(const MixArgs& args, u32 row, u32 stream, u32 column) {
    u32 width = args.norm.group, number = row * args.streams + stream;
    Floats4 x = load_four(args.residual + (number * width + column)), y = {};
    if (args.branch.y) y = load_four(args.branch.y + (row * width + column));
    float factor = args.branch.factors ? args.branch.factors[number] : args.branch.constant;
    return four([&](int k) { return fused(factor, y.f[k], x.f[k]); });
}

DEVICE float* partials_of(const MixArgs& args, u32 row, u32 stream) {
    return args.partials + (row * args.streams + stream) * args.partial_floats;
}

// Adds the shares of up to four streams from `first` on to `sum`.
DEVICE Floats4 add_four_streams(const MixArgs& args, u32 row, u32 index, int first, Floats4 sum) {
    Floats4 parts[4] = {};
    const float* own = partials_of(args, row, first) + index;
#pragma unroll
    for (int i = 0; i < 4; i++, own += args.partial_floats)
        if (first + i < args.streams) parts[i] = load_four(own);
    return four([&](int k) { return sum.f[k] + ((parts[0].f[k] + parts[1].f[k]) + (parts[2].f[k] + parts[3].f[k])); });
}

// Four outputs of `down`, or after those of `inject`, over the number of streams.
DEVICE Floats4 add_streams(const MixArgs& args, u32 row, u32 index) {
    Floats4 sum = {};
#pragma unroll 1
    for (int first = 0; first < args.streams; first += 4) sum = add_four_streams(args, row, index, first, sum);
    return sum;
}

// The block turns the logits of `inject` into the streams' factors.
DEVICE void write_factors(const MixArgs& args, int first_row, int rows) {
    await_inputs();
    for (int i = thread_id(); i < rows * args.inject.rows; i += block_threads()) {
        int t = quotient(i, args.streams), stream = i - t * args.streams;
        Floats4 logits = add_streams(args, first_row + t, args.down.rows + (stream & ~3));
        float low = stream & 1 ? logits.f[1] : logits.f[0], high = stream & 1 ? logits.f[3] : logits.f[2];
        args.factors[first_row * args.streams + i] = 2 * fast_sigmoid(stream & 2 ? high : low);
    }
}
