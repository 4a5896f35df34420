// Records when each CUDA kernel and copy of a program ran, for trace.py, which says how to build and use it.
#include <cupti.h>

#include <cstdio>
#include <cstdlib>

namespace {
constexpr size_t BUFFER_BYTES = 64 << 20;
FILE* output;

void give_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
    *buffer = (uint8_t*)malloc(BUFFER_BYTES);
    *bytes = BUFFER_BYTES;
    *most_records = 0;
}

void take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t bytes) {
    for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, bytes, &record) == CUPTI_SUCCESS;) {
        if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
            // Its direction and kibibytes stand in place of a grid.
            auto& copy = *(CUpti_ActivityMemcpy5*)record;
            fprintf(output, "%lu %lu %u copy %d %lu 0 0\n", copy.start, copy.end, copy.correlationId, copy.copyKind,
                    copy.bytes >> 10);
            continue;
        }
        auto& kernel = *(CUpti_ActivityKernel9*)record;
        fprintf(output, "%lu %lu %u %s %d %d %d %d\n", kernel.start, kernel.end, kernel.correlationId, kernel.name,
                kernel.gridX, kernel.gridY, kernel.gridZ, kernel.blockX);
    }
    free(buffer);
}
}  // namespace

// The driver calls this as it starts.
extern "C" int InitializeInjection() {
    output = fopen(getenv("TRACE"), "w");
    atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), fclose(output); });
    cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);
    return cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS;
}
