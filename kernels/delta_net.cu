// A window through a gated DeltaNet, between its projections: convolution, recurrence, norm and gate.
//
// A block keeps one head's matrix in registers: four threads share a column, 32 keys each. Tentative rows leave the
// stored matrix alone and are logged. The next window first replays those that were committed, so a commit costs no
// launch and no second reading of the state. A window's second micro-batch replays the first one's rows likewise.
#include "common/delta.h"

namespace {
enum { CHUNK = TENTATIVE };

// Each quarter of a vector starts in another bank.
DEVICE int padded(int i) { return i + (i >> 5) * 4; }

struct Chunk {
    alignas(16) float vectors[CHUNK][3][DELTA_WIDTH + 16];
    alignas(16) float outputs[CHUNK][DELTA_WIDTH];
    alignas(16) float errors[CHUNK][DELTA_WIDTH];
    float decays[CHUNK], betas[CHUNK];
};

// One channel's convolution along a run.
struct Convolution {
    int channel;
    // By how far back they reach.
    float weights[DELTA_TAPS], recent[DELTA_TAPS];

    DEVICE Convolution(const DeltaHead& head, int own) : channel(head.channel(own)) {
        int taps = head.args.taps, place = (u32)head.run.position % head.ring_size();
        const float* last_weight = head.args.convolution + (u32)((channel + 1) * taps - 1);
#pragma unroll
        for (int back = 0; back < DELTA_TAPS; back++) weights[back] = recent[back] = 0;
#pragma unroll
        for (int back = 0; back < DELTA_TAPS; back++) {
            if (back >= taps) break;
            weights[back] = last_weight[-back];
            if (back == 0 || back > head.run.position) continue;
            recent[back] = head.remembered(own, place - back + (place < back ? head.ring_size() : 0));
        }
    }

    DEVICE float step(float input) {
        float sum = 0;
        recent[0] = input;
#pragma unroll
        for (int back = DELTA_TAPS - 1; back >= 0; back--) {
            sum = fused(weights[back], recent[back], sum);
            if (back > 0) recent[back] = recent[back - 1];
        }
        return fast_silu(sum);
    }
};

struct Quarter {
    float f[32];

    DEVICE void load(const float* from, int stride) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            Floats4 four = *(const Floats4*)(from + i * stride);
#pragma unroll
            for (int k = 0; k < 4; k++) f[4 * i + k] = four.f[k];
        }
    }

    DEVICE void store(float* to, int stride) const {
#pragma unroll
        for (int i = 0; i < 8; i++)
            *(Floats4*)(to + i * stride) = {{f[4 * i], f[4 * i + 1], f[4 * i + 2], f[4 * i + 3]}};
    }

    // Over the whole column.
    DEVICE float dot(const Quarter& other) const {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 32; i++) sums[i % 4] = fused(f[i], other.f[i], sums[i % 4]);
        float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        sum += shuffle_xor(sum, 8);
        return sum + shuffle_xor(sum, 16);
    }

    DEVICE void update(float decay, const Quarter& key, float error) {
#pragma unroll
        for (int i = 0; i < 32; i++) f[i] = fused(key.f[i], error, f[i] * decay);
    }
};
}  // namespace

// Grid: value heads, conversations. Four threads for each column.
KERNEL(delta_net, 4 * DELTA_WIDTH, 1, DeltaArgs) {
    SHARED Chunk chunk;
    if (block_y() >= args.pass.header->run_count) return await_inputs();
    DeltaHead head(args, block_y(), block_x(), false);
    const PassRun& run = head.run;
    // Eight neighbouring lanes have the same keys, so that shared memory serves them at once.
    int width = args.head_width, column = 8 * warp_id() + lane_id() % 8, first_key = lane_id() / 8 * 32;
    int quarter = padded(first_key);
    float *stored = head.matrix(column, first_key), *log = head.log();

    Quarter matrix = {}, vector;
    if (run.position > 0) matrix.load(stored, 4 * block_threads());
    bool convolves = thread_id() < 3 * width;
    int own = convolves ? thread_id() : 0, kind = quotient(own, width), place = (u32)run.position % head.ring_size();
    Convolution convolution(head, own);
    int replayed = run.replay + run.logged;
    Floats4 norm = lane_values(args.norm.weight, width);
    // Keys past the head's width stay zero throughout.
    if (width < DELTA_WIDTH) {
        for (u32 i = thread_id(); i < sizeof chunk.vectors / sizeof(float); i += block_threads())
            ((float*)chunk.vectors)[i] = 0;
        block_sync();
    }
#pragma unroll 1
    for (int t = warp_id(); t < replayed; t += block_warps()) {
        const float* row = log + t * LOG_ROW;
        Floats4 key = lane_values(row, width), errors = lane_values(row + DELTA_WIDTH, width);
        if (lane_id() == 0) chunk.decays[t] = row[2 * DELTA_WIDTH];
        *(Floats4*)(chunk.vectors[t][KEY] + padded(4 * lane_id())) = key;
        *(Floats4*)(chunk.vectors[t][VALUE] + padded(4 * lane_id())) = errors;
    }
    block_sync();
    for (int t = 0; t < replayed; t++) {
        vector.load(chunk.vectors[t][KEY] + quarter, 4);
        matrix.update(chunk.decays[t], vector, chunk.vectors[t][VALUE][padded(column)]);
    }
    if ((!run.keep || args.only_replays) && (run.replay > 0 || run.position == 0))
        matrix.store(stored, 4 * block_threads());
    await_inputs();
    if (args.only_replays) return;
    log += run.logged * LOG_ROW;

    for (int first = 0; first < run.rows; first += CHUNK) {
        int rows = lesser<int>(CHUNK, run.rows - first);
        auto start_of = [&](int t) {
            return ((i64)(run.first_row + first + t) * args.value_heads + head.number) * width;
        };
        Floats4 gates = lane_values(args.gate + start_of(lesser(warp_id(), rows - 1)), width);
        block_sync();
        if (convolves) {
            float inputs[CHUNK];
            const float* input = &head.input(convolution.channel, first);
#pragma unroll
            for (int t = 0; t < CHUNK; t++, input += head.channels()) inputs[t] = t < rows ? *input : 0;
#pragma unroll
            for (int t = 0; t < CHUNK; t++) {
                if (t >= rows) break;
                chunk.vectors[t][kind][padded(own - kind * width)] = convolution.step(inputs[t]);
                head.remembered(own, place) = inputs[t];
                place = place + 1 < head.ring_size() ? place + 1 : 0;
            }
        } else if (int t = block_threads() - 1 - thread_id(); t < rows) {
            chunk.decays[t] = exact_exp(head.log_decay(first + t));
            chunk.betas[t] = head.beta(first + t);
        }
        block_sync();
        for (int job = warp_id(); job < 2 * rows; job += block_warps()) {
            Floats4& values = *(Floats4*)(chunk.vectors[job >> 1][job & 1] + padded(4 * lane_id()));
            values = normalised(values, width, (job & 1) == QUERY);
        }
        block_sync();

        for (int t = 0; t < rows; t++) {
            float decay = chunk.decays[t];
            vector.load(chunk.vectors[t][KEY] + quarter, 4);
            float error = chunk.betas[t] * fused(-decay, matrix.dot(vector), chunk.vectors[t][VALUE][padded(column)]);
            matrix.update(decay, vector, error);
            vector.load(chunk.vectors[t][QUERY] + quarter, 4);
            float output = matrix.dot(vector);
            if (first_key == 0) chunk.outputs[t][column] = output, chunk.errors[t][column] = error;
        }
        block_sync();
        // The last warps write the log, while the first finish the outputs.
        for (int t = block_warps() - 1 - warp_id(); t < rows && !run.keep; t += block_warps()) {
            float* row = log + t * LOG_ROW;
            if (lane_id() == 0) row[2 * DELTA_WIDTH] = chunk.decays[t];
            ((Floats4*)row)[lane_id()] = load_four(chunk.vectors[t][KEY] + padded(4 * lane_id()));
            ((Floats4*)(row + DELTA_WIDTH))[lane_id()] = lane_values(chunk.errors[t], width);
        }
        for (int t = warp_id(); t < rows; t += block_warps()) {
            if (t > warp_id()) gates = lane_values(args.gate + start_of(t), width);
            Floats4 outputs = gated(args, lane_values(chunk.outputs[t], width), gates, norm);
            store_activations(args.out, start_of(t) + 4 * lane_id(), outputs, 4 * lane_id() < width);
        }
    }
    if (run.keep) matrix.store(stored, 4 * block_threads());
}
