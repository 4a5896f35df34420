// MMQ: a chunk's 8-bit activations times the weights' own codes, on the integer matrix units.
//
// The result has the very bits that docs/formats.md defines for a chunk, so the CPU can take some of its experts.
// In each step a thread unpacks 128 columns of one row into shared memory, and each warp then multiplies its 32 rows by
// all the vectors, one group of 32 columns at a time. The matrix units give a group's integer dot products, and scaling
// those takes most of the time.
#include "common/gemm.h"

#if PREFILL_MMQ
namespace {
// How a format's groups are scaled. Q2_0 is plain too, but so quick to unpack that it gains from a kernel of its own.
enum Scaling { ONLY_Q2_0, PLAIN, WITH_MINIMA, BY_SIXTEEN, ONLY_NVFP4 };
enum { GROUPS = STEP / 32, PIECES = STEP / 16, STRIDE = STEP + LINE_PADDING };
// The vectors that the block copies at once.
enum { COPIED_AT_ONCE = GEMM_ROWS / PIECES };

template <Scaling S, int Vectors> struct Shared {
    Words4 rows[GEMM_ROWS][STRIDE / 16], vectors[Vectors][STRIDE / 16];
    // Each row's scale, and then its minimum or its two sub-scales.
    alignas(16) float row_factors[S > PLAIN ? 2 : 1][GROUPS][GEMM_ROWS];
    // Each vector's scale, and then its sum of codes. Four spare ones stagger the banks.
    alignas(16) float vector_factors[GROUPS][Vectors + 4][S == WITH_MINIMA ? 2 : 1];
    // Each vector's first group in the input, in the order of the threads that copy it.
    alignas(16) u32 inputs[COPIED_AT_ONCE][Vectors / COPIED_AT_ONCE];
};

// One step of a row, as signed codes with no offset.
template <Scaling S>
DEVICE void unpack_centred(Span& span, const Weights& weights, const u8* tile, int step, int row, const u32* codebook) {
    int format = S == ONLY_NVFP4 ? NVFP4 : weights.format;
    if (S != ONLY_NVFP4 && format == NVFP4) __builtin_unreachable();
    if constexpr (S == ONLY_Q2_0) return unpack::centred_q2_0(span, tile, step, row, weights.columns);
    unpack_span(span, format, tile, step, row, weights.columns, codebook);
    if (format == Q4_0 || format == Q5_0)
#pragma unroll
        for (u32& word : span.words) word = unpack::less(word, span.offset);
}

// Lists the copies for one step of the first `count` vectors. Past their end, the last group repeats.
template <Scaling S, int Vectors, class Copy>
DEVICE void copy_vectors(Shared<S, Vectors>& shared, Activations x, int count, int step, int groups, Copy copy) {
    u32 thread = thread_id();
    if (!PTX_ARCH) pin_in_register(thread);
    u32 piece = thread % PIECES, is_odd = piece % 2, vector = thread / PIECES;
    u32 group = lesser<u32>(GROUPS * step + piece / 2, groups - 1);
    const u8* codes = (const u8*)x.codes + 32 * group + 16 * is_odd;
    u64 pairs[Vectors / COPIED_AT_ONCE / 2];
#pragma unroll
    for (int i = 0; i < Vectors / COPIED_AT_ONCE / 2; i++) pairs[i] = ((const u64*)shared.inputs[vector])[i];
#pragma unroll
    for (int i = 0; i < Vectors / COPIED_AT_ONCE / 2; i++) {
        u64 pair = pairs[i];
        if (vector >= count) break;
        copy(3 * i, &shared.vectors[vector][piece], (const Words4*)(codes + 32ull * (u32)pair));
        if (u32 second = vector + COPIED_AT_ONCE; second < count)
            copy(3 * i + 1, &shared.vectors[second][piece], (const Words4*)(codes + 32 * (pair >> 32)));
        // Of the two threads that copy a group, each brings the factors for one of the two vectors.
        const GroupScale* from = x.scales + (group + (u32)(pair >> 32 * is_odd));
        float* to = shared.vector_factors[piece / 2][vector + is_odd * COPIED_AT_ONCE];
        if constexpr (S == WITH_MINIMA) copy(3 * i + 2, (GroupScale*)to, from);
        else copy(3 * i + 2, to, &from->scale);
        vector += 2 * COPIED_AT_ONCE;
    }
}

template <Scaling S, int Vectors> DEVICE void store_row(Shared<S, Vectors>& shared, const Span& span) {
#pragma unroll
    for (int k = 0; k < 32; k += 4)
        shared.rows[thread_id()][k / 4] = {{span.words[k], span.words[k + 1], span.words[k + 2], span.words[k + 3]}};
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        shared.row_factors[0][g][unpacked_row()] = span.scales[g];
        if constexpr (S > PLAIN) shared.row_factors[1][g][unpacked_row()] = as_float(span.extras[g]);
    }
}

// A row's term for one group, from its integer dot products: whole, or of each sixteen columns.
template <Scaling S> DEVICE float term(int low, int high, float scale, float extra, float sum_of_codes) {
    if constexpr (S == BY_SIXTEEN) return scale * (float)((i8)as_bits(extra) * low + (i8)(as_bits(extra) >> 8) * high);
    if constexpr (S == ONLY_NVFP4) {
        float first = scale_biased(low, half_to_float(as_bits(extra)));
        return scale * fused(half_to_float(as_bits(extra) >> 16), scale_biased(high, 1), first);
    }
    float scaled = scale_biased(low, scale);
    return S == WITH_MINIMA ? fused(-extra, sum_of_codes, scaled) : scaled;
}

// Each number of vectors has its own code, as a branch between matmuls would make them wait for each other.
template <Scaling S, int Vectors, int Most = Vectors>
DEVICE void multiply_step(WarpSums<Vectors>& sums, const Shared<S, Vectors>& shared, int count, int groups) {
    // A wide block is seldom short of vectors, so it makes do with fewer versions.
    constexpr int GRAIN = Vectors > GEMM_VECTORS ? 32 : PTX_ARCH ? 8 : 16;
    if constexpr (Most > GRAIN)
        if (count <= Most - GRAIN) return multiply_step<S, Vectors, Most - GRAIN>(sums, shared, count, groups);
    constexpr int FACTORS = S == WITH_MINIMA ? 2 : 1;
    constexpr bool IN_HALVES = S == BY_SIXTEEN || S == ONLY_NVFP4;
    struct alignas(8 * FACTORS) Pair { float factors[2][FACTORS]; };
#pragma unroll 1
    for (int group = 0; group < groups; group++) {
        RowTile a[ROW_TILES];
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++)
            a[m] = load_rows<IN_HALVES>((const u8*)&shared.rows[32 * warp_id() + 16 * m][2 * group], STRIDE);
        OwnRows scales = *(const OwnRows*)&shared.row_factors[0][group][first_own_row()],
                extras = *(const OwnRows*)&shared.row_factors[S > PLAIN][group][first_own_row()];
#pragma unroll
        for (int n = 0; 16 * n < Most; n++) {
            VectorTile b = load_vectors<IN_HALVES>((const u8*)&shared.vectors[16 * n][2 * group], STRIDE);
            int own_vectors = lesser(Most - 16 * n, 16) * LANE_VECTORS / 16;
            Pair pairs[LANE_VECTORS / 2];
#pragma unroll
            for (int v = 0; v < own_vectors; v += 2)
                pairs[v / 2] = *(const Pair*)shared.vector_factors[group][16 * n + tile_vector(v)];
#pragma unroll
            for (int m = 0; m < ROW_TILES; m++) {
                TileSums<int> low = {}, high = {};
                if constexpr (S == BY_SIXTEEN) {
                    add_byte_halves(low, high, a[m], b);
                } else if constexpr (S == ONLY_NVFP4) {
                    each_tile_sum([&](int r, int v) { low[r][v] = high[r][v] = BIAS_BITS; });
                    add_byte_halves(low, high, a[m], b);
                } else {
                    each_tile_sum([&](int r, int v) { low[r][v] = BIAS_BITS; });
                    add_bytes(low, a[m], b);
                }
                each_tile_sum([&](int r, int v) {
                    if (v >= own_vectors) return;
                    const float* factors = pairs[v / 2].factors[v % 2];
                    int own = LANE_ROWS * m + r;
                    float product = term<S>(low[r][v], high[r][v], scales.f[own], extras.f[own], factors[FACTORS - 1]);
                    sums[m][n][r][v] = fused(product, factors[0], sums[m][n][r][v]);
                    settle(sums[m][n][r][v]);
                });
            }
        }
    }
}

template <Scaling S, int Vectors> DEVICE void multiply_bytes(const GemmArgs& args) {
    SHARED Shared<S, Vectors> shared;
    GemmJob<Vectors> job(args);
    if (job.vectors <= 0) return;
    const Weights& weights = job.part.weights;
    int groups = weights.columns >> 5, steps = divide_up(groups, GROUPS);
    u32 step_bytes = quotient(weights.tile_bytes / TILE, steps);
    const u32* codebook = stage_codebook(dynamic_shared<u32>(), weights);
    if (u32 vector = thread_id(); vector < Vectors)
        shared.inputs[vector % COPIED_AT_ONCE][vector / COPIED_AT_ONCE] = job.input(args, vector) * groups;

    WarpSums<Vectors> sums = {};
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        block_sync();
        auto copies = [&](auto copy) { copy_vectors(shared, args.x, job.vectors, step, groups, copy); };
        copy_during<Vectors / COPIED_AT_ONCE / 2 * 3>(copies, [&] {
            int row = unpacked_row() % TILE;
            pin_in_register(row);
            if (step + 2 < steps) prefetch(job.tile + (TILE * (step + 2) + row) * step_bytes);
            Span span;
            unpack_centred<S>(span, weights, job.tile, step, row, codebook);
            store_row(shared, span);
        });
        block_sync();
        multiply_step(sums, shared, job.vectors, lesser<int>(GROUPS, groups - GROUPS * step));
    }
    job.store(sums, [](int) { return 1.0f; });
}
}  // namespace

// Narrow blocks suit experts with few rows, as more of them run at once. Wide ones unpack each weight less often,
// and need more registers than AMD's lanes have.
#define MMQ_KERNEL(name, blocks, S, vectors) \
    KERNEL(name, GEMM_ROWS, blocks, GemmArgs) { multiply_bytes<S, vectors>(args); }
#if PTX_ARCH
#define WIDE_KERNEL(suffix, S) MMQ_KERNEL(gemm_bytes_wide##suffix, 3, S, MMQ_WIDE_VECTORS)
#else
#define WIDE_KERNEL(suffix, S)
#endif
// Only a data centre card's shared memory has room for one more block.
enum { ONE_MORE = PTX_ARCH == 800 || PTX_ARCH == 900 || PTX_ARCH == 1000 };
#define KERNELS(suffix, S)                                                   \
    MMQ_KERNEL(gemm_bytes##suffix, 3 + ONE_MORE, S, GEMM_VECTORS)            \
    MMQ_KERNEL(gemm_bytes_narrow##suffix, 4 + ONE_MORE, S, GEMM_VECTORS / 2) \
    WIDE_KERNEL(suffix, S)

KERNELS(, PLAIN)
KERNELS(_q2_0, ONLY_Q2_0)
KERNELS(_by_sixteen, BY_SIXTEEN)
KERNELS(_nvfp4, ONLY_NVFP4)
#if MMQ_KQUANTS
KERNELS(_with_minima, WITH_MINIMA)
#endif
#endif
