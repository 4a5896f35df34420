// Moving, adding and normalising rows of activations.
#include "common/arithmetic.h"

// Grid: pieces of the source's row, rows. The source may be host memory, so each value is read once.
KERNEL(repeat, 256, 1, RepeatArgs) {
    int column = 4 * (block_x() * block_threads() + thread_id());
    if (column >= args.from_width) return;
    Floats4 values = load_system((const Floats4*)(args.from + (i64)block_y() * args.from_width + column));
    for (; column < args.width; column += args.from_width)
        *(Floats4*)(args.out + (i64)block_y() * args.width + column) = values;
}

// Grid: pieces of a row, rows.
KERNEL(gather, 256, 1, GatherArgs) {
    int column = block_x() * block_threads() + thread_id();
    if (column < args.width)
        args.out[block_y() * args.width + column] = args.from[args.pass.rows[block_y()].source * args.width + column];
}

// Grid: pieces of a stream, rows, streams.
KERNEL(concatenate, 256, 1, ConcatenateArgs) {
    int column = block_x() * block_threads() + thread_id();
    if (column >= args.width) return;
    i64 stream = (i64)(block_y() * args.stream_count + block_z()) * args.width;
    store_activation(args.out, 2 * stream + column, args.shared[(i64)block_y() * args.width + column]);
    store_activation(args.out, 2 * stream + args.width + column, args.streams[stream + column]);
}

// Makes the twins of `x`.
KERNEL(quantise, 256, 1, QuantiseArgs) {
    Activations twins = args.x;
    twins.values = nullptr;
    i64 index = (i64)block_x() * block_threads() + thread_id();
    if (index < args.values) store_activation(twins, index, args.x.values[index]);
}

// Grid: groups, rows. A branch is as wide as a group.
KERNEL(add_and_norm, 1024, 1, NormArgs) {
    int width = args.norm.group, row = block_y();
    i64 first = ((i64)row * grid_x() + block_x()) * width;
    float factor = branch_factor(args.branch, row, block_x()), squares = 0;
    for (int i = thread_id(); i < width; i += block_threads()) {
        float value = args.x[first + i];
        if (args.branch.y) args.x[first + i] = value = fused(factor, args.branch.y[(i64)row * width + i], value);
        squares = fused(value, value, squares);
    }
    if (!args.norm.weight) return;
    float scale = inverse_rms(block_sum(squares), width, args.norm.epsilon);
    for (int i = thread_id(); i < width; i += block_threads())
        store_activation(args.out, first + i, args.x[first + i] * scale * args.norm.weight[block_x() * width + i]);
}
