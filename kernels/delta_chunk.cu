// A chunk's rows through a gated DeltaNet, sixteen rows at a time on the matrix units.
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

// A run's part of the scratch arrays. Its last step may be short, so each run has room for one more.
struct Steps {
    const DeltaArgs& args;
    u32 first;

    DEVICE Steps(const DeltaArgs& args, int run)
        : args(args), first(args.pass.header->runs[run].first_row / ROWS + run) {}

    DEVICE KeyStep& of_keys(int step, int head) const {
        return ((KeyStep*)args.key_steps)[(first + step) * args.key_heads + head];
    }
    DEVICE ValueStep& of_values(int step, int head) const {
        return ((ValueStep*)args.value_steps)[(first + step) * args.value_heads + head];
    }
    DEVICE u32 row_floats() const { return args.value_heads * args.head_width; }
    DEVICE float* values(int row) const { return args.values + (u64)(first * ROWS + row) * row_floats(); }

    // A step takes less time than a load from VRAM, so the block brings a later one's inputs into the cache.
    DEVICE void prefetch_step(int step, int key_head, int head) const {
        enum { LINE = 128 };
        u32 own = thread_id(), column = 64 * block_x() + own % 2 * 32;
        if (own * LINE < sizeof(KeyStep)) prefetch((const u8*)&of_keys(step, key_head) + own * LINE);
        if (own * LINE < sizeof(ValueStep)) prefetch((const u8*)&of_values(step, head) + own * LINE);
        if (own < 2 * ROWS && column < args.head_width)
            prefetch(values(step * ROWS + own / 2) + (head * args.head_width + column));
    }
};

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

// Convolves four neighbouring channels of some rows from `first` on. Inputs past the run's end repeat its last.
template <int Rows> DEVICE void convolve(Floats4 (&outputs)[Rows], const DeltaHead& head, int own, int first) {
    // With more, the inputs do not fit in registers, and each is loaded once for each tap.
    enum { USUAL_TAPS = 4 };
    int channel = head.channel(own), taps = head.args.taps;
    auto input = [&](int row) { return load_four(&head.input(channel, lesser(row, head.run.rows - 1))); };
    auto earlier_input = [&](int row) {
        int position = head.run.position + row;
        if (row >= 0) return input(row);
        if (position < 0 || row <= -taps) return Floats4{};
        return load_four(&head.remembered(own, (u32)position % head.ring_size()));
    };
    const float* last_weight = head.args.convolution + (u32)((channel + 1) * taps - 1);
    auto weights_of = [&](int back) {
        return four([&](int k) { return back < taps ? last_weight[k * taps - back] : 0; });
    };
    auto add = [](Floats4& sum, Floats4 weight, Floats4 x) {
        sum = four([&](int k) { return fused(weight.f[k], x.f[k], sum.f[k]); });
    };
    for (Floats4& sum : outputs) sum = {};
    if (taps <= USUAL_TAPS) {
        Floats4 inputs[USUAL_TAPS - 1 + Rows];
#pragma unroll
        for (int i = USUAL_TAPS - 2 + Rows; i >= 0; i--) {
            int t = i - (USUAL_TAPS - 1);
            inputs[i] = t < 0 ? earlier_input(first + t) : input(first + t);
        }
        Floats4 weights[USUAL_TAPS];
#pragma unroll
        for (int back = 0; back < USUAL_TAPS; back++) weights[back] = weights_of(back);
#pragma unroll
        for (int i = 0; i < Rows * USUAL_TAPS; i++) {
            int t = i / USUAL_TAPS, tap = i % USUAL_TAPS;
            add(outputs[t], weights[USUAL_TAPS - 1 - tap], inputs[t + tap]);
        }
    } else {
#pragma unroll 1
        for (int back = taps - 1; back >= 0; back--)
#pragma unroll
            for (int t = 0; t < Rows; t++) add(outputs[t], weights_of(back), earlier_input(first + t - back));
    }
#pragma unroll
    for (Floats4& sum : outputs) sum = four([&](int k) { return fast_silu(sum.f[k]); });
}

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

    ValueStep& step = Steps(head.args, block_z()).of_values(block_x(), head.number);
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

// Grid: steps, key heads, conversations. It also leaves the convolved values in `values`.
KERNEL(delta_prepare, ROWS * ROWS, 3, DeltaArgs) {
    enum { WARPS = ROWS * ROWS / 32 };
    SHARED Floats4 quads[2][ROWS][DELTA_WIDTH / 4 + 1];
    SHARED float grams[2][ROWS][ROWS + 1], scratch[WARPS][2][ROWS][ROWS + 1];
    auto value = [&](int kind, int t, int i) -> float& { return ((float*)quads[kind][t])[i]; };
    int width = args.head_width, first = block_x() * ROWS,
        sharing = divide_up(args.value_heads - block_y(), args.key_heads);
    if (first >= args.pass.header->runs[block_z()].rows) return;
    Steps prepared(args, block_z());

    // The parts are the query, the key, and each value head that shares them. A warp takes half the rows of one.
    for (int job = warp_id(); job < 2 * (2 + sharing); job += WARPS) {
        int part = job / 2, kind = lesser<int>(part, VALUE), first_own = job % 2 * ROWS / 2;
        DeltaHead head(args, block_z(), block_y() + (part - kind) * args.key_heads);
        bool is_inside = 4 * lane_id() < width;
        Floats4 outputs[ROWS / 2];
        convolve(outputs, head, kind * width + (is_inside ? 4 * lane_id() : 0), first + first_own);
        float* values = prepared.values(first + first_own) + head.number * width;
#pragma unroll
        for (int t = 0; t < ROWS / 2; t++, values += prepared.row_floats()) {
            if (!is_inside || first + first_own + t >= head.run.rows) outputs[t] = {};
            if (kind == VALUE && is_inside) ((Floats4*)values)[lane_id()] = outputs[t];
        }
        if (kind == VALUE) continue;
#pragma unroll
        for (int t = 0; t < ROWS / 2; t++)
            quads[kind][first_own + t][lane_id()] = normalised(outputs[t], width, kind == QUERY);
    }
    block_sync();

    int t = thread_id() / ROWS, s = thread_id() % ROWS;
    float dots[2] = {};
#pragma unroll 8
    for (int quad = 0; quad < DELTA_WIDTH / 4; quad++)
        for (int kind = 0; kind < 2; kind++) dots[kind] = dot(quads[kind][t][quad], quads[KEY][s][quad], dots[kind]);
    for (int kind = 0; kind < 2; kind++) grams[kind][t][s] = dots[kind];
    KeyStep& step = prepared.of_keys(block_x(), block_y());
    for (int tile = warp_id(); tile < KEY_TILES; tile += WARPS) {
        step.keys[tile].put([&](int t, int i) { return value(KEY, t, 16 * tile + i); });
        step.queries[tile].put([&](int t, int i) { return value(QUERY, t, 16 * tile + i); });
        step.turned_keys[tile].put([&](int i, int t) { return value(KEY, t, 16 * tile + i); });
    }
    block_sync();
    for (int other = warp_id(); other < sharing; other += WARPS)
        prepare_value_step(DeltaHead(args, block_z(), block_y() + other * args.key_heads), grams, scratch[warp_id()]);
}

// A warp keeps 16 columns of the matrix, and turns their values into outputs. Those columns are the rows of its tiles,
// so each product's sums are the next one's operand.
static DEVICE void scan(const DeltaArgs& args, int width) {
    DeltaHead head(args, block_z(), block_y());
    Steps prepared(args, block_z());
    const PassRun& run = head.run;
    int key_head = block_y() % args.key_heads, steps = divide_up(run.rows, ROWS);
    for (int own = block_x() * block_threads() + thread_id(); own < 3 * width; own += grid_x() * block_threads())
        for (int row = greater(0, run.rows + 1 - args.taps); row < run.rows; row++)
            head.remembered(own, (run.position + row) % head.ring_size()) = head.input(head.channel(own), row);
    int first_column = 16 * (block_x() * block_warps() + warp_id()), tiles = divide_up(width, 16);
    if (first_column >= width) return;
    auto column = [&](int r) { return first_column + tile_row(r); };
    auto has_column = [&](int r) { return width % 16 == 0 || column(r) < width; };

    TileSums<float> matrix[KEY_TILES], next_values;
    // Each operand is fetched for the next step as soon as this one has used it.
    Prefetched keys, queries, turned_keys;
    auto each_entry = [&](auto visit) {
#pragma unroll
        for (int tile = 0; tile < KEY_TILES; tile++)
            each_tile_sum([&](int r, int v) {
                visit(matrix[tile][r][v], has_column(r), head.matrix(column(r), 16 * tile + tile_vector(v)));
            });
    };
    auto value_at = [&](int step, int r, int v) {
        u32 own = tile_vector(0) * prepared.row_floats() + head.number * width + column(0);
        return prepared.values(step * ROWS + tile_vector(v) - tile_vector(0)) + own + (column(r) - column(0));
    };
    VectorTile solve, attend;
    LaneRows fades, tails;
    auto fetch_value_step = [&](int step) {
        const ValueStep& next = prepared.of_values(step, head.number);
        solve = next.solve.get(), attend = next.attend.get();
        fades = next.fades[lane_in_row()], tails = next.tails[lane_in_row()];
        each_tile_sum([&](int r, int v) { next_values[r][v] = has_column(r) ? *value_at(step, r, v) : 0; });
    };
    each_entry([](float& entry, bool inside, const float* stored) { entry = inside ? *stored : 0; });
    keys.fetch(prepared.of_keys(0, key_head).keys);
    queries.fetch(prepared.of_keys(0, key_head).queries);
    turned_keys.fetch(prepared.of_keys(0, key_head).turned_keys);
    fetch_value_step(0);

#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        int following = lesser(step + 1, steps - 1);
        const KeyStep& next = prepared.of_keys(following, key_head);
        if (step + STEPS_AHEAD < steps) prepared.prefetch_step(step + STEPS_AHEAD, key_head, head.number);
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
            keys.fetch(prepared.of_keys(step, key_head).keys);
            queries.fetch(prepared.of_keys(step, key_head).queries);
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
            if (has_column(r)) *value_at(step, r, v) = outputs[r][v];
        });
    }
    each_entry([](float entry, bool inside, float* stored) {
        if (inside) *stored = entry;
    });
}

// Grid: groups of columns, value heads, conversations. A warp is alone on its scheduler, so each branch holds it up.
// Most fall away where the width is known.
KERNEL(delta_scan, 128, 1, DeltaArgs) {
    if (FETCHES_AHEAD && args.head_width == DELTA_WIDTH) scan(args, DELTA_WIDTH);
    else scan(args, args.head_width);
}

// Grid: rows. A warp takes a head at a time.
KERNEL(delta_gate, 512, 1, DeltaArgs) {
    int width = args.head_width, row = block_x(), run = args.pass.rows[row].run;
    const float* of_row = Steps(args, run).values(row - args.pass.header->runs[run].first_row);
    Floats4 weights = lane_values(args.norm.weight, width);
    store_to_fit<Block>(args.out, row, [&](float half_factor) {
        float largest = 0;
        for (int head = warp_id(); head < args.value_heads; head += block_warps()) {
            i64 first = ((i64)row * args.value_heads + head) * width;
            const float* values = of_row + head * width;
            Floats4 outputs = gated(args, lane_values(values, width), lane_values(args.gate + first, width), weights);
            largest = largest_of(outputs, largest);
            store_activations(args.out, first + 4 * lane_id(), outputs, 4 * lane_id() < width, half_factor);
        }
        return largest;
    });
}
