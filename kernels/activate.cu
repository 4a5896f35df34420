// The steps between a chunk's matrix products.
#include "common/arithmetic.h"

// Any grid; a block takes a vector at a time.
KERNEL(activate, 256, 1, ActivateArgs) {
    int first = args.bounds[0] ? *args.bounds[0] : 0, end = args.bounds[1] ? *args.bounds[1] : args.vectors;
    for (int vector = first + block_x(); vector < end; vector += grid_x())
        for (int column = thread_id(); column < args.width; column += block_threads()) {
            i64 index = (i64)vector * args.width + column;
            store_activation(args.out, index, silu(args.scale * args.gate[index]) * (args.up ? args.up[index] : 1));
        }
}

// Grid: pieces of a stream, rows.
KERNEL(blend_streams, 256, 1, BlendArgs) {
    int column = block_x() * block_threads() + thread_id(), row = block_y();
    if (column >= args.width) return;
    if (args.factors && column < args.streams) {
        float& factor = args.factors[row * args.streams + column];
        factor = 2 * sigmoid(factor / args.streams);
    }
    float sum = 0;
#pragma unroll 4
    for (int stream = 0; stream < args.streams; stream++) {
        i64 index = ((i64)row * args.streams + stream) * args.width + column;
        sum += half_to_float(args.normed[index]) / (1 + fast_exp(-args.gates[index]));
    }
    store_activation(args.x, (i64)row * args.width + column, sum / args.streams);
}
