// The one function of bcryptprimitives.dll that Rust's standard library needs. Wine 8 lacks that file.

unsigned char SystemFunction036(void* bytes, unsigned long count);

__declspec(dllexport) int ProcessPrng(void* bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
