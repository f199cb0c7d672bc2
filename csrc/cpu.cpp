// Which instruction sets this CPU and its operating system can run.
#include <cstdint>

#include "export.h"

#ifdef _MSC_VER
#include <intrin.h>

// state: the registers that the system must save (XCR0). features: bits of CPUID leaf 7, EBX.
static bool has(uint64_t state, uint32_t features) {
    int info[4];
    __cpuid(info, 1);
    const int fma_and_osxsave = 1 << 12 | 1 << 27;
    if ((info[2] & fma_and_osxsave) != fma_and_osxsave || (_xgetbv(0) & state) != state) return false;
    __cpuidex(info, 7, 0);
    return (uint32_t(info[1]) & features) == features;
}

EXPORT int shoestring_has_avx2() { return has(0x06, 1u << 5); }
EXPORT int shoestring_has_avx512() { return has(0xe6, 1u << 16 | 1u << 30 | 1u << 31); }
#else
EXPORT int shoestring_has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
EXPORT int shoestring_has_avx512() {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}
#endif
