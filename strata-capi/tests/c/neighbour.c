/* Linked with neighbour.rs: each library keeps its own runtime, and its own panic hook. */

#include "check.h"

void neighbour_start(void);
uint32_t neighbour_panic(void);

int main(int argc, char **argv) {
    model = argv[argc - 1];
    neighbour_start();
    strata_engine *engine = open_engine();
    strata_stream *stream = submit(engine, STORY(4));
    CHECK(neighbour_panic() == 1 && finish(stream).tokens == 4);
    strata_engine_free(engine);
}
