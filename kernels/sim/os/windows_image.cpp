// Loads a module's ELF file, which Windows cannot. Modules need few kinds of relocation, and few functions of C.
#include <windows.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <memory>

#include "../lanes.h"
#include "os.h"

namespace sim {
namespace {
// ELF's structs and numbers, as far as they are read.
struct Header {
    char unused[32];
    uint64_t segments, sections;
    uint16_t more[4], segment_count, section_bytes, section_count;
};
struct Segment {
    uint32_t type, flags;
    uint64_t offset, address, physical_address, file_bytes, bytes, alignment;
};
struct Section {
    uint32_t name, type;
    uint64_t flags, address, offset, bytes;
    uint32_t link, info;
    uint64_t alignment, entry_bytes;
};
struct Symbol {
    uint32_t name;
    uint8_t type : 4, binding : 4, visibility;
    uint16_t section;
    uint64_t value, bytes;
};
struct Relocation {
    uint64_t address;
    uint32_t type, symbol;
    int64_t addend;
};
enum { PT_LOAD = 1, PT_TLS = 7, SHT_RELA = 4, SHT_DYNSYM = 11, STB_WEAK = 2 };
enum { R_64 = 1, R_GLOB_DAT = 6, R_JUMP_SLOT = 7, R_RELATIVE = 8, R_DTPMOD64 = 16, R_DTPOFF64 = 17 };

// A thread runs one kernel at a time, so all modules have their SHARED variables in one place.
struct alignas(256) SharedMemory {
    char bytes[16 << 20];
};

char* shared_memory() {
    static thread_local std::unique_ptr<SharedMemory> memory(new SharedMemory);
    return memory->bytes;
}

MODULE_ABI void* thread_local_address(const uint64_t module_and_offset[2]) { return shared_memory() + module_and_offset[1]; }

MODULE_ABI int read_clock(int, int64_t seconds_and_nanoseconds[2]) {
    int64_t now = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
    seconds_and_nanoseconds[0] = now / 1'000'000'000, seconds_and_nanoseconds[1] = now % 1'000'000'000;
    return 0;
}

template <auto FUNCTION, class... Arguments> MODULE_ABI auto for_module(Arguments... arguments) { return FUNCTION(arguments...); }

const std::map<std::string, void*> IMPORTS = {
    {"__tls_get_addr", (void*)thread_local_address},
    {"clock_gettime", (void*)read_clock},
    {"exp2f", (void*)for_module<exp2f, float>},
    {"log2f", (void*)for_module<log2f, float>},
    {"memcpy", (void*)for_module<memcpy, void*, const void*, size_t>},
    {"memmove", (void*)for_module<memmove, void*, const void*, size_t>},
    {"memset", (void*)for_module<memset, void*, int, size_t>},
};
}  // namespace

std::string Image::load(const char* file) {
    auto& header = *(const Header*)file;
    auto segments = (const Segment*)(file + header.segments);
    auto sections = (const Section*)(file + header.sections);
    size_t end = 0;
    for (auto segment = segments; segment < segments + header.segment_count; segment++) {
        if (segment->type == PT_LOAD) end = segment->address + segment->bytes;
        if (segment->type == PT_TLS) shared_bytes = segment->bytes;
    }
    if (shared_bytes > sizeof(SharedMemory)) return "the module has too many SHARED variables";
    base = (char*)VirtualAlloc(nullptr, end, MEM_RESERVE | MEM_COMMIT, PAGE_EXECUTE_READWRITE);
    for (auto segment = segments; segment < segments + header.segment_count; segment++)
        if (segment->type == PT_LOAD) memcpy(base + segment->address, file + segment->offset, segment->file_bytes);

    const Symbol* table = nullptr;
    const char* names = nullptr;
    for (auto section = sections; section < sections + header.section_count; section++) {
        if (section->type != SHT_DYNSYM) continue;
        table = (const Symbol*)(file + section->offset), names = file + sections[section->link].offset;
        for (auto symbol = table + 1; symbol < table + section->bytes / sizeof(Symbol); symbol++) {
            std::string name = names + symbol->name;
            if (symbol->section) symbols[name] = base + symbol->value;
            else if (IMPORTS.count(name)) symbols[name] = IMPORTS.at(name);
            else if (symbol->binding != STB_WEAK) return "the module needs " + name + ", which IMPORTS lacks";
        }
    }
    for (auto section = sections; section < sections + header.section_count; section++) {
        for (size_t at = 0; section->type == SHT_RELA && at < section->bytes; at += sizeof(Relocation)) {
            auto [address, type, index, addend] = *(const Relocation*)(file + section->offset + at);
            auto& place = *(uint64_t*)(base + address);
            switch (type) {
            case R_RELATIVE: place = (uint64_t)base + addend; break;
            case R_64:
            case R_GLOB_DAT:
            case R_JUMP_SLOT: place = (uint64_t)find(names + table[index].name) + addend; break;
            case R_DTPOFF64: place = table[index].value + addend; break;
            case R_DTPMOD64: break;
            default: return "the module has a relocation of type " + std::to_string(type);
            }
        }
    }
    return "";
}

Image::~Image() {
    if (base) VirtualFree(base, 0, MEM_RELEASE);
}

const void* Image::find(const std::string& symbol) const { return symbols.count(symbol) ? symbols.at(symbol) : nullptr; }

void* Image::shared() const { return shared_memory(); }
}  // namespace sim
