// The n-gram layer after its projections: a gated value for each stream, and a dilated convolution over time.
//
// The residual and the key are [rows][streams][width], and the value is [rows][width]. The gate needs sums over a
// stream, so it has a block for each. The convolution has a thread for each channel of each row, and finds the inputs
// of earlier passes in a ring.
#include "common/arithmetic.h"

// Grid: streams, rows. Adds the gated value to the residual, and leaves the convolution's input in `key`.
KERNEL(ngram_gate, 1024, 1, NgramArgs) {
    await_inputs();
    int width = args.key_norm.group, first = block_x() * width;
    float *residual = args.residual + (i64)block_y() * args.width + first,
          *key = args.key + (i64)block_y() * args.width + first;
    const float* value = args.value + (i64)block_y() * width;
    float key_squares = 0, query_squares = 0, value_squares = 0, dot = 0;
    for (int i = thread_id(); i < width; i += block_threads()) {
        key_squares = fused(key[i], key[i], key_squares);
        query_squares = fused(residual[i], residual[i], query_squares);
        value_squares = fused(value[i], value[i], value_squares);
        dot = fused(key[i] * args.key_norm.weight[first + i], residual[i] * args.query_norm.weight[first + i], dot);
    }
    float match = block_sum(dot) / square_root(width);
    match *= inverse_rms(block_sum(key_squares), width, args.key_norm.epsilon);
    match *= inverse_rms(block_sum(query_squares), width, args.query_norm.epsilon);
    float sign = (match > 0) - (match < 0), gate = sigmoid(sign * square_root(greater(sign * match, 1e-6f)));
    float scale = gate * inverse_rms(gate * gate * block_sum(value_squares), width, args.convolution_norm.epsilon);
    for (int i = thread_id(); i < width; i += block_threads()) {
        residual[i] = fused(gate, value[i], residual[i]);
        key[i] = value[i] * scale * args.convolution_norm.weight[first + i];
    }
}

// Grid: pieces of a row, rows.
KERNEL(ngram_convolve, 256, 1, NgramArgs) {
    await_inputs();
    int channel = block_x() * block_threads() + thread_id(), row = block_y();
    if (channel >= args.width) return;
    PassRow place = args.pass.rows[row];
    int first_row = args.pass.header->runs[place.run].first_row;
    const float* recent = state_of(args.recent, place.slot);
    float sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < args.taps; tap++) {
        int back = (args.taps - 1 - tap) * args.dilation;
        if (back > place.position) continue;
        const float* input = row - back >= first_row ? args.key + (i64)(row - back) * args.width
                                                     : recent + (place.position - back) % args.ring * args.width;
        sum = fused(args.convolution[channel * args.taps + tap], input[channel], sum);
    }
    args.residual[(i64)row * args.width + channel] += silu(sum);
}

// Grid: pieces of a row, rows. It runs once no row reads the ring any more.
KERNEL(ngram_remember, 256, 1, NgramArgs) {
    await_inputs();
    int channel = block_x() * block_threads() + thread_id(), row = block_y();
    PassRow place = args.pass.rows[row];
    PassRun run = args.pass.header->runs[place.run];
    if (channel >= args.width || row + args.ring < run.first_row + run.rows) return;
    float* recent = state_of(args.recent, place.slot);
    recent[place.position % args.ring * args.width + channel] = args.key[(i64)row * args.width + channel];
}
