// Moving, adding and normalising rows of activations.
#include "common/arithmetic.h"

// Grid: pieces of the source's row, rows. The source may be host memory, so each value is read once.
KERNEL(repeat, 256, 1, RepeatArgs) {
    await_inputs();
    int column = 4 * (block_x() * block_threads() + thread_id());
    if (column >= args.from_width) return;
    Floats4 values = load_system((const Floats4*)(args.from + (i64)block_y() * args.from_width + column));
    for (; column < args.width; column += args.from_width)
        *(Floats4*)(args.out + (i64)block_y() * args.width + column) = values;
}

// Grid: pieces of a row, rows.
KERNEL(gather, 256, 1, GatherArgs) {
    await_inputs();
    int column = block_x() * block_threads() + thread_id();
    if (column < args.width)
        args.out[block_y() * args.width + column] = args.from[args.pass.rows[block_y()].source * args.width + column];
}

// Grid: pieces of a stream, rows, streams.
KERNEL(concatenate, 256, 1, ConcatenateArgs) {
    await_inputs();
    int column = block_x() * block_threads() + thread_id();
    if (column >= args.width) return;
    i64 stream = (i64)(block_y() * args.stream_count + block_z()) * args.width;
    store_activation(args.out, 2 * stream + column, args.shared[(i64)block_y() * args.width + column]);
    store_activation(args.out, 2 * stream + args.width + column, args.streams[stream + column]);
}

// Makes the twins of `x`.
KERNEL(quantise, 256, 1, QuantiseArgs) {
    await_inputs();
    Activations twins = args.x;
    twins.values = nullptr;
    i64 index = (i64)block_x() * block_threads() + thread_id();
    if (index >= args.values) return;
    float value = args.x.values[index];
    store_activation(twins, index, value);
    if (args.rests) args.rests[index] = float_to_half(value - half_to_float(float_to_half(value)));
}

// Grid: groups, rows. A branch is as wide as a group.
KERNEL(add_and_norm, 1024, 1, NormArgs) {
    await_inputs();
    int width = args.norm.group, row = block_y();
    i64 first = ((i64)row * grid_x() + block_x()) * width;
    float factor = branch_factor(args.branch, row, block_x()), squares = 0;
#pragma unroll 4
    for (int i = 4 * thread_id(); i < width; i += 4 * block_threads()) {
        Floats4 x = load_four(args.x + first + i);
        if (args.branch.y) {
            Floats4 y = load_four(args.branch.y + (i64)row * width + i);
            *(Floats4*)(args.x + first + i) = x = four([&](int k) { return fused(factor, y.f[k], x.f[k]); });
        }
        squares = dot(x, x, squares);
    }
    if (!args.norm.weight) return;
    float scale = inverse_rms(block_sum(squares), width, args.norm.epsilon);
    store_each(args.out, first, width, [&](int i) {
        Floats4 x = load_four(args.x + first + i), weight = load_four(args.norm.weight + block_x() * width + i);
        return four([&](int k) { return x.f[k] * scale * weight.f[k]; });
    });
}
