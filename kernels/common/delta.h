// What a DeltaNet's kernels for windows and for chunks share: a head's memory, its inputs and its norms.
#pragma once
#include "arithmetic.h"

enum { QUERY = 0, KEY = 1, VALUE = 2, LOG_ROW = 2 * DELTA_WIDTH + 4 };

// One value head of one conversation. Its channels are its q, k and v, counted as `kind * head_width + i`.
struct DeltaHead {
    const DeltaArgs& args;
    PassRun run;
    int number;
    float* memory;

    // With `in_turns`, `index` counts the value heads so that they take the key heads in turns, whatever their order.
    DEVICE DeltaHead(const DeltaArgs& args, int run_index, int index, bool in_turns = true)
        : args(args), run(args.pass.header->runs[run_index]), number(in_turns ? number_of(args, index) : index),
          memory(state_of(args.memory, run.slot) + (i64)number * args.head_floats) {}

    static DEVICE int number_of(const DeltaArgs& args, int index) {
        int turn = quotient(index, args.key_heads);
        return args.neighbours ? (index - turn * args.key_heads) * args.neighbours + turn : index;
    }

    // The matrix lies as a window's threads read it: four to a column, each with 32 keys in eight loads.
    DEVICE float* matrix(int column, int key) const {
        return memory + ((key % 32 / 4 * args.head_width + column) * 4 + key / 32) * 4 + key % 4;
    }
    DEVICE float* log() const { return memory + DELTA_WIDTH * args.head_width; }

    // A channel's inputs by position, for as long as a row that is taken back may need them.
    DEVICE int ring_size() const { return args.taps - 1 + TENTATIVE; }
    DEVICE float& remembered(u32 own, u32 place) const {
        return memory[(DELTA_WIDTH + place * 3) * args.head_width + own + TENTATIVE * LOG_ROW];
    }

    DEVICE int channel(int own) const {
        int kind = quotient(own, args.head_width);
        int runs = quotient(number, args.neighbours ? args.neighbours : args.key_heads);
        int key_head = args.neighbours ? runs : number - runs * args.key_heads;
        return (kind * (args.key_heads - 1) + (kind == VALUE ? number : key_head)) * args.head_width + own;
    }

    DEVICE u32 channels() const { return (2 * args.key_heads + args.value_heads) * args.head_width; }
    DEVICE const float& input(u32 channel, int row) const {
        return args.qkv[(u64)(u32)(run.first_row + row) * channels() + channel];
    }

    DEVICE float log_decay(int row) const {
        return args.decay[number] *
               softplus(args.alpha[(run.first_row + row) * args.value_heads + number] + args.decay_bias[number]);
    }

    DEVICE float beta(int row) const {
        return fast_sigmoid(args.beta[(run.first_row + row) * args.value_heads + number]);
    }
};

// A warp scales a query or a key to unit length, and a query by the head's width too. Each lane has four of its values.
DEVICE Floats4 normalised(Floats4 own, int width, bool is_query) {
    float scale = fast_reciprocal(square_root((warp_sum(dot(own, own, 0)) + 1e-6f) * (is_query ? width : 1)));
    return four([&](int k) { return own.f[k] * scale; });
}

// A warp norms and gates one head's outputs. Each lane has four, or zeros.
DEVICE Floats4 gated(const DeltaArgs& args, Floats4 outputs, Floats4 gates, Floats4 weights) {
    float scale = fast_reciprocal(
        square_root(warp_sum(dot(outputs, outputs, 0)) * fast_reciprocal(args.head_width) + args.norm.epsilon));
    return four([&](int k) {
        return outputs.f[k] * scale * weights.f[k] * fast_sigmoid(gates.f[k]) * (args.silu_gate ? gates.f[k] : 1);
    });
}

// This lane's four of a head's values, or zeros.
DEVICE Floats4 lane_values(const float* head, int width) {
    return 4 * lane_id() < width ? load_four(head + 4 * lane_id()) : Floats4{};
}
