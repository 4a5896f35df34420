// A window's projections: several matrices times the same few vectors, in one launch.
//
// out[vector][row] = scale * (weights[row] · x[vector]). A block owns some tiles of 16 rows of one matrix, and up to
// BATCH vectors. common/matmul.h and common/fragments.h say how its threads share them.
#include "common/fragments.h"
#include "common/whole_rows.h"
#if PTX_ARCH >= 800
#include "common/wide_projection.h"
#endif

// Grid: batches of vectors; each matrix's groups of tiles one after another. In that order the weights are read once.
template <int Build> DEVICE void project_parts(const ProjectArgs& args) {
    PartBlock own = PartBlock::of(args);
    const ProjectPart& part = own.part;
    int block = own.block, columns = part.weights.columns;
    int first_vector = block_x() * part.batch, vectors = lesser(part.batch, args.vectors - first_vector);
    if (vectors <= 0) return await_inputs();
    TileRun run(part, part.weights.data, block);
    auto fill = [&](const Stage& stage) {
        int run = quotient(block, part.slice_blocks), slice = run - quotient(run, part.slices) * part.slices;
        stage.copy(args.x, [&](int t) { return ((first_vector + t) * part.slices + slice) * columns; });
    };
    auto multiply = [&] {
        // For a draft's coarse head.
        if constexpr (Build == Q2_0)
            if (part.weights.format == Build && part.tiles_per_block == block_warps() && columns % LARGEST_BLOCK == 0 &&
                !args.slice_spans)
                return multiply_whole_rows<Build, true, PROJECT_THREADS>(part.weights, run.tiles, vectors, run, fill);
#if PTX_ARCH >= 800
        if constexpr (has_fragments(Build)) {
            if (part.weights.format == Build && columns % LARGEST_BLOCK == 0)
                return multiply_fragments<(Format)Build>(run.first, columns, run.tiles, vectors, fill);
            return run.multiply<Build == Q8_0 ? Build : ONLY_FLOATS>(vectors, fill);
        } else
#endif
            return run.multiply<Build, PROJECT_THREADS>(vectors, fill);
    };
    run.store(multiply(), first_vector, args.scale, args.slice_spans);
}

KERNEL(project, MATMUL_THREADS, 1, ProjectArgs) { project_parts<ANY_FORMAT>(args); }
KERNEL(project_floats, MATMUL_THREADS, 1, ProjectArgs) { project_parts<ONLY_FLOATS>(args); }

#define PROJECT(F) KERNEL(project_##F, PROJECT_THREADS, 2, ProjectArgs) { project_parts<F>(args); }
PROJECT(Q2_0) PROJECT(Q3_K) PROJECT(Q4_K) PROJECT(Q5_K) PROJECT(Q6_K) PROJECT(Q8_0) PROJECT(IQ3_S) PROJECT(IQ4_XS)
PROJECT(MXFP4) PROJECT(NVFP4)
