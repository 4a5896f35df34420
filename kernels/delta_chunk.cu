// One conversation's rows of a chunk through a gated DeltaNet, sixteen rows at a time on the matrix units.
//
// Within such a step, let γ_t be the decay from its start through row t, and M the matrix at its start. Then
//
//   e_t = β_t (v_t - γ_t Mᵀk_t - sum over s < t of γ_t / γ_s (k_t · k_s) e_s)     so E = solve (V - γ K M)
//   o_t = γ_t Mᵀq_t + sum over s <= t of γ_t / γ_s (q_t · k_s) e_s                so O = γ Q M + attend E
//   M   = γ_last M + sum over s of γ_last / γ_s k_s e_sᵀ
//
// `solve` and `attend` do not depend on M, so `delta_prepare` makes them for all steps at once. Only `delta_scan` goes
// step by step. Its matrix stays in f32, and is rounded to halves for each product.
#include "common/delta.h"
#include "common/vectors.h"
#include "tiles/tiles.h"

namespace {
enum { ROWS = DELTA_STEP, KEY_TILES = DELTA_WIDTH / 16, STEPS_AHEAD = 4 };
constexpr float SHRINK = 0x1p-8f;
// NVIDIA has the registers to fetch a key step's operands a step ahead. AMD has not, and multiplies a narrow head's
// tiles of zeros too, as a branch would keep each tile's load from starting before the product ahead of it.
constexpr bool FETCHES_AHEAD = PTX_ARCH;

// A value for each of the step's rows whose sums a lane holds.
struct alignas(16) LaneRows { float f[LANE_VECTORS]; };

typedef GlobalVectors KeyTiles[KEY_TILES];
struct KeyStep { KeyTiles keys, queries, turned_keys; };
// The fades are γ_t, and the tails γ_last / γ_t, by `lane_in_row`.
struct ValueStep { GlobalVectors solve, attend; LaneRows fades[ROW_LANES], tails[ROW_LANES]; };
static_assert(sizeof(KeyStep) == DELTA_KEY_STEP_BYTES && sizeof(ValueStep) == DELTA_VALUE_STEP_BYTES);

DEVICE KeyStep& key_step(const DeltaArgs& args, int step, int head) {
    return ((KeyStep*)args.key_steps)[step * args.key_heads + head];
}
DEVICE ValueStep& value_step(const DeltaArgs& args, int step, int head) {
    return ((ValueStep*)args.value_steps)[step * args.value_heads + head];
}

// A step takes less time than a load from VRAM, so the block brings a later one's inputs into the cache.
DEVICE void prefetch_step(const DeltaArgs& args, int step, int key_head, int head) {
    enum { LINE = 128 };
    int own = thread_id(), column = 64 * block_x() + own % 2 * 32;
    if (own * LINE < sizeof(KeyStep)) prefetch((const u8*)&key_step(args, step, key_head) + own * LINE);
    if (own * LINE < sizeof(ValueStep)) prefetch((const u8*)&value_step(args, step, head) + own * LINE);
    if (own < 2 * ROWS && column < args.head_width)
        prefetch(args.values + ((i64)(step * ROWS + own / 2) * args.value_heads + head) * args.head_width + column);
}

// One of a key step's operands.
struct Prefetched {
    const GlobalVectors* source;
    VectorTile tiles[KEY_TILES];

    DEVICE void fetch(const KeyTiles& from) {
        source = from;
#pragma unroll
        for (int tile = 0; tile < KEY_TILES && FETCHES_AHEAD; tile++) tiles[tile] = from[tile].get();
    }

    DEVICE VectorTile operator[](int tile) const { return FETCHES_AHEAD ? tiles[tile] : source[tile].get(); }
};

// A warp makes one value head's step. `scratch` is its own.
DEVICE void prepare_value_step(const DeltaHead& head, const float (&grams)[2][ROWS][ROWS + 1],
                               float (&scratch)[2][ROWS][ROWS + 1]) {
    int own = lane_id() % ROWS, row = block_x() * ROWS + own;
    float faded = row < head.run.rows ? head.log_decay(row) : 0, beta = row < head.run.rows ? head.beta(row) : 0;
#pragma unroll
    for (int distance = 1; distance < ROWS; distance *= 2) {
        float earlier = shuffle(faded, (own - distance) & (ROWS - 1));
        if (own >= distance) faded += earlier;
    }
    // The low lanes fill a column of the system for E, and the high ones a column of `attend`.
    bool solves = lane_id() < ROWS;
    auto& square = scratch[solves ? KEY : QUERY];
#pragma unroll
    for (int t = 0; t < ROWS; t++) {
        float weight = fast_exp(lesser(shuffle(faded, t) - faded, 0.0f)), factor = shuffle(beta, t);
        square[t][own] = t < own + solves ? 0 : weight * grams[solves ? KEY : QUERY][t][own] * (solves ? factor : 1);
    }
    warp_sync();
    float column[ROWS];
#pragma unroll
    for (int t = 0; t < ROWS; t++) {
        column[t] = t == own ? beta : 0;
#pragma unroll
        for (int s = 0; s < t; s++) column[t] = fused(-scratch[KEY][t][s], column[s], column[t]);
    }
    warp_sync();
#pragma unroll
    for (int t = 0; t < ROWS; t++)
        if (solves) scratch[KEY][t][own] = column[t];
    warp_sync();

    ValueStep& step = value_step(head.args, block_x(), head.number);
    step.solve.put([&](int t, int s) { return scratch[KEY][t][s]; });
    step.attend.put([&](int t, int s) { return scratch[QUERY][t][s]; });
    float last = shuffle(faded, ROWS - 1);
    LaneRows fades, tails;
#pragma unroll
    for (int v = 0; v < LANE_VECTORS; v++) {
        float own = shuffle(faded, tile_vector(v));
        fades.f[v] = fast_exp(own), tails.f[v] = fast_exp(last - own);
    }
    if (tile_row(0) == 0) step.fades[lane_in_row()] = fades, step.tails[lane_in_row()] = tails;
    warp_sync();
}
}  // namespace

// Grid: steps, key heads. It also leaves the convolved values in `values`.
KERNEL(delta_prepare, ROWS * ROWS, 3, DeltaArgs) {
    enum { WARPS = ROWS * ROWS / 32 };
    SHARED Floats4 quads[2][ROWS][DELTA_WIDTH / 4 + 1];
    SHARED float grams[2][ROWS][ROWS + 1], scratch[WARPS][2][ROWS][ROWS + 1];
    auto value = [&](int kind, int t, int i) -> float& { return ((float*)quads[kind][t])[i]; };
    int width = args.head_width, first = block_x() * ROWS,
        sharing = divide_up(args.value_heads - block_y(), args.key_heads);

    // The channels are the query's, the key's, and those of each value head that shares them, all padded alike.
    for (int job = thread_id(); job < (2 + sharing) * DELTA_WIDTH; job += block_threads()) {
        int part = job / DELTA_WIDTH, kind = lesser<int>(part, VALUE), i = job % DELTA_WIDTH;
        DeltaHead head(args, args.run, block_y() + (part - kind) * args.key_heads);
        Convolution convolution(head, kind * width + lesser(i, width - 1), first);
        int rows = i < width ? head.run.rows - first : 0;
        float inputs[ROWS];
#pragma unroll
        for (int t = 0; t < ROWS; t++) inputs[t] = t < rows ? head.input(convolution.channel, first + t) : 0;
#pragma unroll
        for (int t = 0; t < ROWS; t++) {
            float output = t < rows ? convolution.step(inputs[t]) : 0;
            if (kind != VALUE) value(kind, t, i) = output;
            else if (i < width) args.values[((i64)(first + t) * args.value_heads + head.number) * width + i] = output;
        }
    }
    block_sync();
    for (int job = warp_id(); job < 2 * ROWS; job += WARPS) {
        Floats4& own = quads[job / ROWS][job % ROWS][lane_id()];
        own = normalised(own, width, job / ROWS == QUERY);
    }
    block_sync();

    int t = thread_id() / ROWS, s = thread_id() % ROWS;
    float dots[2] = {};
#pragma unroll 8
    for (int quad = 0; quad < DELTA_WIDTH / 4; quad++)
        for (int kind = 0; kind < 2; kind++) dots[kind] = dot(quads[kind][t][quad], quads[KEY][s][quad], dots[kind]);
    for (int kind = 0; kind < 2; kind++) grams[kind][t][s] = dots[kind];
    KeyStep& step = key_step(args, block_x(), block_y());
    for (int tile = warp_id(); tile < KEY_TILES; tile += WARPS) {
        step.keys[tile].put([&](int t, int i) { return value(KEY, t, 16 * tile + i); });
        step.queries[tile].put([&](int t, int i) { return value(QUERY, t, 16 * tile + i); });
        step.turned_keys[tile].put([&](int i, int t) { return value(KEY, t, 16 * tile + i); });
    }
    block_sync();
    for (int other = warp_id(); other < sharing; other += WARPS)
        prepare_value_step(DeltaHead(args, args.run, block_y() + other * args.key_heads), grams, scratch[warp_id()]);
}

// Grid: groups of columns, value heads. A warp keeps 16 columns of the matrix, and turns their values into outputs.
// Those columns are the rows of its tiles, so each product's sums are the next one's operand.
KERNEL(delta_scan, 128, 1, DeltaArgs) {
    DeltaHead head(args, args.run, block_y());
    const PassRun& run = head.run;
    int width = args.head_width, key_head = block_y() % args.key_heads, steps = divide_up(run.rows, ROWS);
    for (int own = block_x() * block_threads() + thread_id(); own < 3 * width; own += grid_x() * block_threads())
        for (int row = greater(0, run.rows + 1 - args.taps); row < run.rows; row++)
            head.remembered(own, (run.position + row) % head.ring_size()) = head.input(head.channel(own), row);
    int first_column = 16 * (block_x() * block_warps() + warp_id()), tiles = divide_up(width, 16);
    if (first_column >= width) return;
    auto column = [&](int r) { return first_column + tile_row(r); };

    TileSums<float> matrix[KEY_TILES], next_values;
    // Each operand is fetched for the next step as soon as this one has used it.
    Prefetched keys, queries, turned_keys;
    auto each_entry = [&](auto visit) {
#pragma unroll
        for (int tile = 0; tile < KEY_TILES; tile++)
            each_tile_sum([&](int r, int v) {
                visit(matrix[tile][r][v], column(r) < width, head.matrix(column(r), 16 * tile + tile_vector(v)));
            });
    };
    auto value_at = [&](int step, int r, int v) {
        return args.values + ((i64)(step * ROWS + tile_vector(v)) * args.value_heads + head.number) * width + column(r);
    };
    VectorTile solve, attend;
    LaneRows fades, tails;
    auto fetch_value_step = [&](int step) {
        const ValueStep& next = value_step(args, step, head.number);
        solve = next.solve.get(), attend = next.attend.get();
        fades = next.fades[lane_in_row()], tails = next.tails[lane_in_row()];
        each_tile_sum([&](int r, int v) { next_values[r][v] = column(r) < width ? *value_at(step, r, v) : 0; });
    };
    each_entry([](float& entry, bool inside, const float* stored) { entry = inside ? *stored : 0; });
    keys.fetch(key_step(args, 0, key_head).keys);
    queries.fetch(key_step(args, 0, key_head).queries);
    turned_keys.fetch(key_step(args, 0, key_head).turned_keys);
    fetch_value_step(0);

#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        int following = lesser(step + 1, steps - 1);
        const KeyStep& next = key_step(args, following, key_head);
        if (step + STEPS_AHEAD < steps) prefetch_step(args, step + STEPS_AHEAD, key_head, head.number);
        // A step is linear in the matrix and the values. If they overflow as halves, it is taken again with less of both.
        TileSums<float> outputs, errors;
        float shrunk = 1;
        auto scale_matrix = [&](float factor) { each_entry([&](float& entry, bool, float*) { entry *= factor; }); };
#pragma unroll 1
        for (;;) {
            TileSums<float> known = {};
            each_tile_sum([&](int r, int v) { outputs[r][v] = errors[r][v] = 0; });
#pragma unroll
            for (int tile = 0; tile < KEY_TILES; tile++) {
                if (FETCHES_AHEAD && tile >= tiles) break;
                RowTile columns = as_rows(matrix[tile]);
                add_halves(known, columns, keys[tile]);
                add_halves(outputs, columns, queries[tile]);
            }
            keys.fetch(next.keys);
            queries.fetch(next.queries);
            each_tile_sum([&](int r, int v) {
                known[r][v] = fused(-fades.f[v], known[r][v], next_values[r][v]);
                outputs[r][v] *= fades.f[v];
            });
            add_halves(errors, as_rows(known), solve);
            add_halves(outputs, as_rows(errors), attend);
            // An infinite operand spoils every output of its column.
            if (!ballot((outputs[0][0] + outputs[LANE_ROWS - 1][0]) * 0 != 0) || shrunk < 0x1p-112f) break;
            shrunk *= SHRINK;
            scale_matrix(SHRINK);
            each_tile_sum([&](int r, int v) { next_values[r][v] *= SHRINK; });
            keys.fetch(key_step(args, step, key_head).keys);
            queries.fetch(key_step(args, step, key_head).queries);
        }
        each_tile_sum([&](int r, int v) { errors[r][v] *= tails.f[v]; });
        float fade = shuffle(fades.f[LANE_VECTORS - 1], 31);
        fetch_value_step(following);

        RowTile faded_errors = as_rows(errors);
#pragma unroll
        for (int tile = 0; tile < KEY_TILES; tile++) {
            if (FETCHES_AHEAD && tile >= tiles) break;
            each_tile_sum([&](int r, int v) { matrix[tile][r][v] *= fade; });
            add_halves(matrix[tile], faded_errors, turned_keys[tile]);
        }
        turned_keys.fetch(next.turned_keys);
        if (shrunk < 1) {
            scale_matrix(1 / shrunk);
            each_tile_sum([&](int r, int v) { outputs[r][v] /= shrunk; });
        }
        each_tile_sum([&](int r, int v) {
            if (column(r) < width) *value_at(step, r, v) = outputs[r][v];
        });
    }
    each_entry([](float entry, bool inside, float* stored) {
        if (inside) *stored = entry;
    });
}

// Grid: the run's rows. A warp takes a head at a time.
KERNEL(delta_gate, 512, 1, DeltaArgs) {
    int width = args.head_width, row = args.first_row + block_x();
    Floats4 weights = lane_values(args.norm.weight, width);
    store_to_fit<Block>(args.out, row, [&](float half_factor) {
        float largest = 0;
        for (int head = warp_id(); head < args.value_heads; head += block_warps()) {
            i64 first = ((i64)row * args.value_heads + head) * width;
            const float* values = args.values + ((i64)block_x() * args.value_heads + head) * width;
            Floats4 outputs = gated(args, lane_values(values, width), lane_values(args.gate + first, width), weights);
            largest = largest_of(outputs, largest);
            store_activations(args.out, first + 4 * lane_id(), outputs, 4 * lane_id() < width, half_factor);
        }
        return largest;
    });
}
