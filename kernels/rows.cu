// Operations on whole rows of activations: copying, quantising, adding a bias or a branch, and normalising.
//
// Buffers are [rows][width] floats. A copy has a thread for each value or each four. Whatever needs a sum or a maximum
// over a row, or over one of its groups, has a block for each.
#include "common/vectors.h"

// Grid: pieces of the source's row, rows. The source may be host memory, so each value is read once.
KERNEL(repeat, 256, 1, RepeatArgs) {
    await_inputs();
    int column = 4 * (block_x() * block_threads() + thread_id());
    if (column >= args.from_width) return;
    Floats4 values = load_system((const Floats4*)(args.from + (i64)block_y() * args.from_width + column));
    for (; column < args.width; column += args.from_width)
        *(Floats4*)(args.out + block_y() * (args.width + args.gap) + column) = values;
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

// Makes the codes of a window's `x`. Grid: pieces of a vector, vectors.
KERNEL(quantise, 256, 1, QuantiseArgs) {
    await_inputs();
    int column = block_x() * block_threads() + thread_id(), index = block_y() * args.width + column;
    if (column < args.width) store_codes(args.x, index, args.x.values[index]);
}

// Makes the codes and halves of a chunk's `x`. Grid: vectors.
KERNEL(quantise_vectors, 1024, 1, QuantiseArgs) {
    Activations quantised = args.x;
    quantised.values = nullptr;
    const float* values = args.x.values + block_x() * args.width;
    store_vector<Block>(quantised, block_x(), args.width, [&](int i) { return load_four(values + i); });
}

// Makes what the halves of `x` lack. Grid: vectors.
KERNEL(half_rests, 1024, 1, QuantiseArgs) {
    float factor = 1 / args.x.half_scales[block_x()];
    for (i64 i = block_x() * args.width + 4 * thread_id(); i < (block_x() + 1) * args.width; i += 4 * block_threads()) {
        Floats4 values = load_four(args.x.values + i);
        u64 halves = *(const u64*)(args.x.halves + i);
        auto rest = [&](int k) { return values.f[k] * factor - half_to_float(halves >> 16 * k); };
        *(u64*)(args.rests + i) = pack_halves(rest(0), rest(1)) | (u64)pack_halves(rest(2), rest(3)) << 32;
    }
}

// Grid: rows.
KERNEL(adjust, 1024, 1, AdjustArgs) {
    await_inputs();
    float* row = args.rows + (i64)block_x() * args.width;
    for (int i = thread_id(); i < args.width; i += block_threads()) {
        float value = args.bias ? row[i] + args.bias[i] : row[i];
        row[i] = args.soft_cap > 0 ? soft_capped(value, args.soft_cap) : value;
    }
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
            x = four([&](int k) { return fused(factor, y.f[k], x.f[k]) * args.branch.sum_factor; });
            *(Floats4*)(args.x + first + i) = x;
        }
        squares = dot(x, x, squares);
    }
    if (args.norm.kind == NO_NORM) return;
    float mean = 0;
    if (args.norm.kind == LAYER_NORM) {
        auto total = [&](auto term) {
            float sum = 0;
            for (int i = 4 * thread_id(); i < width; i += 4 * block_threads())
                for (int k = 0; k < 4; k++) sum += term(args.x[first + i + k]);
            return sum;
        };
        mean = block_sum(total([](float x) { return x; })) / width;
        squares = total([&](float x) { return (x - mean) * (x - mean); });
    }
    float scale = inverse_rms(block_sum(squares), width, args.norm.epsilon);
    // A row's groups share their half scale, so it follows from the weights.
    float fitting = half_factor(args.bound);
    if (args.out.halves && block_x() == 0 && thread_id() == 0) args.out.half_scales[row] = 1 / fitting;
    store_each<Block>(args.out, first, width, fitting, [&](int i) {
        int column = block_x() * width + i;
        Floats4 x = load_four(args.x + first + i);
        Floats4 weight = args.norm.weight ? load_four(args.norm.weight + column) : Floats4{{1, 1, 1, 1}};
        Floats4 bias = args.norm.bias ? load_four(args.norm.bias + column) : Floats4{};
        return four([&](int k) { return (x.f[k] - mean) * scale * weight.f[k] + bias.f[k]; });
    });
}
