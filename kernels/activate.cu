// The steps between a chunk's matrix products.
#include "common/arithmetic.h"

// Any grid; a block takes a few vectors at a time.
KERNEL(activate, 256, 1, ActivateArgs) {
    int first = args.bounds[0] ? *args.bounds[0] : 0, end = args.bounds[1] ? *args.bounds[1] : args.vectors;
    for (int vector = first + block_x() * ACTIVATE_VECTORS; vector < end; vector += grid_x() * ACTIVATE_VECTORS) {
        i64 start = (i64)vector * args.width;
        store_each(args.out, start, lesser(ACTIVATE_VECTORS, end - vector) * args.width, [&](int i) {
            Floats4 gate = load_four(args.gate + start + i),
                    up = args.up ? load_four(args.up + start + i) : Floats4{{1, 1, 1, 1}};
            return four([&](int k) { return fast_silu(args.scale * gate.f[k]) * up.f[k]; });
        });
    }
}

// Grid: rows.
KERNEL(blend_streams, 1024, 1, BlendArgs) {
    int row = block_x();
    for (int stream = thread_id(); args.factors && stream < args.streams; stream += block_threads()) {
        float& factor = args.factors[row * args.streams + stream];
        factor = 2 * fast_sigmoid(factor / args.streams);
    }
    store_each(args.x, (i64)row * args.width, args.width, [&](int column) {
        Floats4 sum = {};
#pragma unroll 4
        for (int stream = 0; stream < args.streams; stream++) {
            i64 index = ((i64)row * args.streams + stream) * args.width + column;
            u64 normed = *(const u64*)(args.normed + index);
            Floats4 gates = load_four(args.gates + index);
            sum =
                four([&](int k) { return fused(half_to_float(normed >> 16 * k), fast_sigmoid(gates.f[k]), sum.f[k]); });
        }
        return four([&](int k) { return sum.f[k] / args.streams; });
    });
}
