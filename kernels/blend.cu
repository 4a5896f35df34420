// The end of a chunk's mixer: x[row] is the mean of the [rows][streams][width] normed streams, each value weighted by
// the sigmoid of its gate.
//
// The gates are a matmul's outputs, and as large as the residual. So they never leave the block that makes them, which
// owns one group of columns in all streams, for some of the rows. They pass through shared memory to the threads that
// have four neighbouring columns of a row.
#include "common/gemm.h"
#include "common/pipeline.h"

namespace {
typedef Pipeline<BLEND.rows, BLEND.vectors, BLEND.columns, BLEND.stages, BLEND.warp_rows, BLEND.warp_vectors> Product;
enum { THREADS = 256, STREAMS = BLEND.rows / 32, ROWS_AT_ONCE = THREADS / 8 };
// The rows are blended in two halves, for want of shared memory. Each has 16 of every warp's 32.
enum { HALF_ROWS = BLEND.vectors / 2, TURNS = HALF_ROWS / ROWS_AT_ONCE };
// Four spare floats stagger the banks.
typedef float Gates[HALF_ROWS][BLEND.rows + 4];
static_assert(Product::Job::LINES_AT_ONCE == 2 * 32 && Product::ACROSS == 2);
static_assert(sizeof(Gates) <= BLEND.stages * Product::Job::LINES * (2 * BLEND.columns + LINE_PADDING));

DEVICE void make_factors(const BlendArgs& args, int first_row, int end_row) {
#pragma unroll 1
    for (int i = first_row * args.streams + thread_id(); i < end_row * args.streams; i += THREADS)
        args.factors[i] = 2 * fast_sigmoid(args.factors[i] * args.inverse_streams);
}
}  // namespace

// Grid: groups of columns, groups of rows.
KERNEL(blend_streams, THREADS, 2, BlendArgs) {
    int rows = args.up.vectors, first_row = BLEND.vectors * block_y(), first = args.first_stream;
    int count = args.streams - first;
    if (args.factors && block_x() == 0 && first == 0)
        make_factors(args, first_row, lesser(first_row + BLEND.vectors, rows));

    int own_row = thread_id() / 8, own_column = thread_id() % 8 * 4, column = 32 * block_x() + own_column;
    auto normed = [&](int row, int stream) {
        i64 vector = (i64)lesser(row, rows - 1) * args.streams + first + lesser(stream, count - 1);
        return (const u64*)(args.normed.halves + vector * args.width + column);
    };
#pragma unroll
    for (int i = 0; i < 2; i++) prefetch(normed(first_row + thread_id() / 2, thread_id() % 2 * 2 + i));
    // The block copies two streams' weights at a time, each with half its threads.
    int odd = thread_id() / (THREADS / 2);
    Product::Job job(args.up, (first + odd) * args.width + 32 * (block_x() - odd), 2 * args.width, first_row);
    Product product(job);

    Gates& gates = *dynamic_shared<Gates>();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        block_sync();
#pragma unroll
        for (int v = 0; v < LANE_VECTORS; v++) {
            float* line = gates[product.own_vector / 2 + tile_vector(v)] + product.own_row;
            product.each_row(half, v, [&](int row, float sum) { line[row] = sum; });
        }
        auto row_of = [&](int turn) {
            int line = ROWS_AT_ONCE * turn + own_row;
            return first_row + line / 16 * 32 + 16 * half + line % 16;
        };
        u64 values[TURNS][STREAMS];
        float scales[TURNS], gate_scales[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            scales[turn] = args.normed.half_scales[lesser(row_of(turn), rows - 1)];
            gate_scales[turn] = job.scale(row_of(turn));
#pragma unroll
            for (int stream = 0; stream < STREAMS; stream++) values[turn][stream] = *normed(row_of(turn), stream);
        }
        block_sync();
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            int row = row_of(turn);
            i64 index = (i64)row * args.width + column;
            Floats4 sum = first > 0 && row < rows ? load_four(args.x.values + index) : Floats4{};
#pragma unroll
            for (int stream = 0; stream < STREAMS; stream++) {
                if (stream >= count) break;
                Floats4 logits = load_four(gates[ROWS_AT_ONCE * turn + own_row] + 32 * stream + own_column);
                sum = four([&](int k) {
                    float weight = fast_sigmoid(logits.f[k] * gate_scales[turn]);
                    return fused(half_to_float(values[turn][stream] >> 16 * k), weight, sum.f[k]);
                });
            }
            float factor = count > STREAMS ? 1 : scales[turn] * args.inverse_streams;
            Floats4 mean = four([&](int k) { return sum.f[k] * factor; });
            // No value is larger than the normed ones, so their half scale fits.
            store_activations(args.x, index, mean, row < rows, 1 / scales[turn]);
            if (column == 0 && row < rows) args.x.half_scales[row] = scales[turn];
        }
    }
}
