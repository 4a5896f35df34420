// Several matrices times the same few vectors, in one launch.
#include "common/product.h"

// Grid: each matrix's groups of tiles one after another, batches of vectors.
KERNEL(project, PRODUCT_THREADS, 2, ProjectArgs) {
    int index = 0, first_block = 0;
    while (block_x() >= args.parts[index].end_block) first_block = args.parts[index++].end_block;
    const ProjectPart& part = args.parts[index];
    int first_vector = block_y() * BATCH;
    project_tiles(part.out, part.weights, part.weights.data, (block_x() - first_block) * part.tiles_per_block,
                  part.tiles_per_block, args.x, first_vector, lesser<int>(BATCH, args.vectors - first_vector), args.scale);
}
