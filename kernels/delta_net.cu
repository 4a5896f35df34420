// A gated DeltaNet between its projections: convolution, recurrence, norm and gate.
//
// A block keeps one head's matrix in registers: four threads share a column, 32 keys each. Tentative rows leave the
// stored matrix alone and are logged. The next window first replays those that were committed, so a commit costs no
// launch and no second reading of the state.
#include "common/arithmetic.h"

namespace {
enum { CHUNK = TENTATIVE, QUERY = 0, KEY = 1, VALUE = 2, LOG_ROW = 2 * DELTA_WIDTH + 4 };

// Each quarter of a vector starts in another bank.
DEVICE int padded(int i) { return i + i / 32 * 4; }

struct Chunk {
    alignas(16) float vectors[CHUNK][3][DELTA_WIDTH + 16];
    float outputs[CHUNK][DELTA_WIDTH];
    float decays[CHUNK], betas[CHUNK];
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
        for (int i = 0; i < 8; i++) *(Floats4*)(to + i * stride) = {{f[4 * i], f[4 * i + 1], f[4 * i + 2], f[4 * i + 3]}};
    }

    // Over the whole column.
    DEVICE float dot(const Quarter& other) const {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 32; i++) sums[i % 4] = fused(f[i], other.f[i], sums[i % 4]);
        float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        sum += shuffle_xor(sum, 1);
        return sum + shuffle_xor(sum, 2);
    }

    DEVICE void update(float decay, const Quarter& key, float error) {
#pragma unroll
        for (int i = 0; i < 32; i++) f[i] = fused(key.f[i], error, f[i] * decay);
    }
};

// The head's channels, which are its q, k and v, and their earlier inputs.
struct Channels {
    const DeltaArgs& args;
    PassRun run;
    float* ring;

    DEVICE int ring_size() const { return args.taps - 1 + TENTATIVE; }
    DEVICE int width() const { return (2 * args.key_heads + args.value_heads) * args.head_width; }
    DEVICE float& remembered(int own, int position) const { return ring[position % ring_size() * 3 * args.head_width + own]; }
    DEVICE float input(int channel, int row) const { return args.qkv[(i64)(run.first_row + row) * width() + channel]; }

    DEVICE int channel(int own) const {
        int kind = own / args.head_width, head = kind == VALUE ? block_x() : block_x() % args.key_heads;
        return (kind * args.key_heads + head) * args.head_width + own % args.head_width;
    }

    DEVICE void convolve(Chunk& chunk, int own, int first, int rows) const {
        int channel = this->channel(own);
        float sums[CHUNK] = {};
#pragma unroll 4
        for (int tap = 0; tap < args.taps; tap++) {
            float weight = args.convolution[channel * args.taps + tap];
#pragma unroll
            for (int t = 0; t < CHUNK; t++) {
                int row = first + t + tap + 1 - args.taps, position = run.position + row;
                if (t < rows && position >= 0)
                    sums[t] = fused(weight, row >= 0 ? input(channel, row) : remembered(own, position), sums[t]);
            }
        }
#pragma unroll
        for (int t = 0; t < CHUNK; t++)
            if (t < rows) chunk.vectors[t][own / args.head_width][padded(own % args.head_width)] = silu(sums[t]);
    }

    DEVICE void remember(int own) const {
        int first = greater(0, run.rows - (run.keep ? args.taps - 1 : ring_size()));
        for (int row = first; row < run.rows; row++) remembered(own, run.position + row) = input(channel(own), row);
    }
};

// A warp scales a query or a key to unit length, and a query by the head's width too.
DEVICE void normalise(float* vector, int width, bool is_query) {
    float squares = 0;
    for (int i = lane_id(); i < width; i += 32) squares = fused(vector[padded(i)], vector[padded(i)], squares);
    float scale = 1 / square_root((warp_sum(squares) + 1e-6f) * (is_query ? width : 1));
    for (int i = lane_id(); i < width; i += 32) vector[padded(i)] *= scale;
}

// A warp writes 32 of a row's outputs.
DEVICE void finish(const DeltaArgs& args, const float* outputs, int row, int column) {
    int width = args.head_width;
    i64 index = ((i64)row * args.value_heads + block_x()) * width + column;
    float gate = column < width ? args.gate[index] : 0, squares = 0;
    for (int i = lane_id(); i < width; i += 32) squares = fused(outputs[i], outputs[i], squares);
    float scale = inverse_rms(warp_sum(squares), width, args.norm.epsilon) * (args.silu_gate ? silu(gate) : sigmoid(gate));
    if (column < width) store_activation(args.out, index, outputs[column] * args.norm.weight[column] * scale);
}
}  // namespace

// Grid: value heads, conversations. Four threads for each column.
KERNEL(delta_net, 4 * DELTA_WIDTH, 1, DeltaArgs) {
    SHARED Chunk chunk;
    if (block_y() >= args.pass.header->run_count) return;
    PassRun run = args.pass.header->runs[block_y()];
    int head = block_x(), width = args.head_width, column = thread_id() / 4, quarter = padded(thread_id() % 4 * 32);
    float* memory = args.memory.first + run.slot * args.memory.slot_floats + (i64)head * args.head_floats;
    float *stored = memory + 4 * thread_id(), *log = memory + 32 * block_threads();
    Channels channels = {args, run, log + TENTATIVE * LOG_ROW};

    Quarter matrix = {}, vector;
    if (run.position > 0) matrix.load(stored, 4 * block_threads());
    // Keys past the head's width stay zero throughout.
    for (int i = thread_id(); i < CHUNK * DELTA_WIDTH; i += block_threads()) {
        int t = i / DELTA_WIDTH, k = i % DELTA_WIDTH;
        bool logged = t < run.replay && k < width;
        chunk.vectors[t][QUERY][padded(k)] = 0;
        chunk.vectors[t][KEY][padded(k)] = logged ? log[t * LOG_ROW + k] : 0;
        chunk.vectors[t][VALUE][padded(k)] = logged ? log[t * LOG_ROW + DELTA_WIDTH + k] : 0;
        if (logged && k == 0) chunk.decays[t] = log[t * LOG_ROW + 2 * DELTA_WIDTH];
    }
    block_sync();
    for (int t = 0; t < run.replay; t++) {
        vector.load(chunk.vectors[t][KEY] + quarter, 4);
        matrix.update(chunk.decays[t], vector, chunk.vectors[t][VALUE][padded(column)]);
    }
    if (!run.keep && (run.replay > 0 || run.position == 0)) matrix.store(stored, 4 * block_threads());

    for (int first = 0; first < run.rows; first += CHUNK) {
        int rows = lesser<int>(CHUNK, run.rows - first);
        block_sync();
        if (thread_id() < 3 * width) channels.convolve(chunk, thread_id(), first, rows);
        if (int t = block_threads() - 1 - thread_id(); t < rows) {
            int index = (run.first_row + first + t) * args.value_heads + head;
            chunk.decays[t] = exact_exp(args.decay[head] * softplus(args.alpha[index] + args.decay_bias[head]));
            chunk.betas[t] = sigmoid(args.beta[index]);
        }
        block_sync();
        for (int job = warp_id(); job < 2 * rows; job += block_warps())
            normalise(chunk.vectors[job / 2][job % 2], width, job % 2 == QUERY);
        block_sync();

        for (int t = 0; t < rows; t++) {
            float decay = chunk.decays[t];
            vector.load(chunk.vectors[t][KEY] + quarter, 4);
            float error = chunk.betas[t] * fused(-decay, matrix.dot(vector), chunk.vectors[t][VALUE][padded(column)]);
            matrix.update(decay, vector, error);
            vector.load(chunk.vectors[t][QUERY] + quarter, 4);
            float output = matrix.dot(vector);
            if (thread_id() % 4) continue;
            chunk.outputs[t][column] = output;
            if (run.keep) continue;
            log[t * LOG_ROW + column] = chunk.vectors[t][KEY][padded(column)];
            log[t * LOG_ROW + DELTA_WIDTH + column] = error;
            if (column == 0) log[t * LOG_ROW + 2 * DELTA_WIDTH] = decay;
        }
        block_sync();
        int groups = divide_up(width, 32);
        for (int job = warp_id(); job < rows * groups; job += block_warps())
            finish(args, chunk.outputs[job / groups], run.first_row + first + job / groups, job % groups * 32 + lane_id());
    }
    if (run.keep) matrix.store(stored, 4 * block_threads());
    if (thread_id() < 3 * width) channels.remember(thread_id());
}
