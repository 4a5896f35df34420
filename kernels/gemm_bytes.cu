// MMQ: a chunk's 8-bit activations times the weights' own codes, on the integer matrix units.
#include "common/gemm.h"

#if PREFILL_MMQ
namespace {
enum Scaling { PLAIN, WITH_MINIMA, BY_SIXTEEN };
enum { STRIDE = STEP + LINE_PADDING };

// A sum that starts at these bits is, read as a float, BIAS more than the integer. That saves converting it.
constexpr int BIAS_BITS = 0x4b400000;
constexpr float BIAS = 12582912.0f;

// A group's scale and then its minimum, or the scale of its second half.
struct alignas(8) Factors { float first, second; };

template <int Vectors> struct Shared {
    alignas(16) u8 weights[GEMM_ROWS][STRIDE], x[Vectors][STRIDE];
    Factors factors[4][GEMM_ROWS];
    alignas(16) GroupScale scales[4][Vectors];
    i64 inputs[Vectors];
};

// Each number of tiles has its own code, as a branch between products would make them wait for each other.
template <Scaling S, int Vectors, int Tiles = Vectors / 16>
DEVICE void multiply_step(WarpSums<Vectors>& sums, const Shared<Vectors>& shared, int vectors) {
    if constexpr (Tiles > 1)
        if (vectors <= 16 * (Tiles - 1)) return multiply_step<S, Vectors, Tiles - 1>(sums, shared, vectors);
#pragma unroll 1
    for (int group = 0; group < 4; group++) {
        RowTile a[ROW_TILES];
        Factors factors[ROW_TILES][LANE_ROWS], biases[ROW_TILES][LANE_ROWS];
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++) {
            a[m] = load_rows(&shared.weights[32 * warp_id() + 16 * m][32 * group], STRIDE);
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++) {
                Factors factor = factors[m][r] = shared.factors[group][32 * warp_id() + 16 * m + tile_row(r)];
                biases[m][r] = {-BIAS * factor.first, -BIAS * factor.second};
            }
        }
#pragma unroll
        for (int n = 0; n < Tiles; n++) {
            VectorTile b = load_vectors(&shared.x[16 * n][32 * group], STRIDE);
            // The scale and the sum of codes of two vectors.
            Floats4 pairs[LANE_VECTORS / 2];
#pragma unroll
            for (int v = 0; v < LANE_VECTORS; v += 2)
                pairs[v / 2] = *(const Floats4*)&shared.scales[group][16 * n + tile_vector(v)];
#pragma unroll
            for (int m = 0; m < ROW_TILES; m++) {
                TileSums<int> low, high;
#pragma unroll
                for (int i = 0; i < 8; i++)
                    low[i / LANE_VECTORS][i % LANE_VECTORS] = high[i / LANE_VECTORS][i % LANE_VECTORS] = BIAS_BITS;
                if constexpr (S == BY_SIXTEEN) add_byte_halves(low, high, a[m], b);
                else add_bytes(low, a[m], b);
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    int r = i / LANE_VECTORS, v = i % LANE_VECTORS;
                    Factors factor = factors[m][r], bias = biases[m][r];
                    float term = fused(as_float(low[r][v]), factor.first, bias.first);
                    if constexpr (S == WITH_MINIMA) term = fused(-factor.second, pairs[v / 2].f[v % 2 * 2 + 1], term);
                    if constexpr (S == BY_SIXTEEN) term += fused(as_float(high[r][v]), factor.second, bias.second);
                    sums[m][n][r][v] = fused(term, pairs[v / 2].f[v % 2 * 2], sums[m][n][r][v]);
                    settle(sums[m][n][r][v]);
                }
            }
        }
    }
}

template <Scaling S, int Vectors> DEVICE void multiply_bytes(const GemmArgs& args) {
    SHARED Shared<Vectors> shared;
    GemmJob<Vectors> job(args);
    if (job.vectors <= 0) return;
    int columns = job.part.weights.columns, format = job.part.weights.format;
    const u32* codebook = stage_codebook(dynamic_shared<u32>(), job.part.weights);
    int span_bytes = quotient(job.part.weights.tile_bytes / TILE, divide_up(columns, STEP));
    job.find_inputs(shared.inputs, args);

    WarpSums<Vectors> sums = {};
#pragma unroll 1
    for (int first = 0; first < columns; first += STEP) {
        block_sync();
        stage_vectors<Vectors>(shared.x[0], args.x.codes, shared.inputs, job.vectors, first, columns);
#pragma unroll
        for (int i = 0; i < Vectors; i += GEMM_ROWS / 4) {
            int vector = i + thread_id() / 4, group = thread_id() % 4, column = first + 32 * group;
            GroupScale* scale = &shared.scales[group][vector];
            if (column < columns) copy_async(scale, args.x.scales + ((shared.inputs[vector] + column) >> 5));
            else *scale = {};
        }
        if (first + 2 * STEP < columns) prefetch(job.tile + (TILE * (first / STEP + 2) + thread_id() % TILE) * span_bytes);

        Span span;
        int row = thread_id() % TILE;
        pin_in_register(row);
        unpack_span(span, format, job.tile, first / STEP, row, columns, codebook);
        centre_codes(span, format);
#pragma unroll
        for (int k = 0; k < 8; k++)
            ((Words4*)shared.weights[thread_id()])[k] = {
                {span.words[4 * k], span.words[4 * k + 1], span.words[4 * k + 2], span.words[4 * k + 3]}};
#pragma unroll
        for (int g = 0; g < 4; g++) {
            float scale = span.scales[g];
            u32 extra = span.extras[g];
            shared.factors[g][thread_id()] = S == BY_SIXTEEN ? Factors{scale * (i8)extra, scale * (i8)(extra >> 8)}
                                                             : Factors{scale, as_float(extra)};
        }
        await_copies();
        block_sync();
        multiply_step<S, Vectors>(sums, shared, job.vectors);
    }
    job.store(sums);
}
}  // namespace

// Narrow blocks suit experts with few rows, as more of them run at once. Wide ones unpack each weight half as often,
// and need more registers than AMD's lanes have.
#if PTX_ARCH
#define WIDE_KERNEL(name, S) KERNEL(name, GEMM_ROWS, 2, GemmArgs) { multiply_bytes<S, 2 * GEMM_VECTORS>(args); }
#else
#define WIDE_KERNEL(name, S)
#endif
#define KERNELS(suffix, S)                                                                                   \
    KERNEL(gemm_bytes##suffix, GEMM_ROWS, 3, GemmArgs) { multiply_bytes<S, GEMM_VECTORS>(args); }            \
    KERNEL(gemm_bytes_narrow##suffix, GEMM_ROWS, 4, GemmArgs) { multiply_bytes<S, GEMM_VECTORS / 2>(args); } \
    WIDE_KERNEL(gemm_bytes_wide##suffix, S)

KERNELS(, PLAIN)
KERNELS(_by_sixteen, BY_SIXTEEN)
#if MMQ_KQUANTS
KERNELS(_with_minima, WITH_MINIMA)
#endif
#endif
