// Included before an AVX-512 source file, this has SIMDe stand in for all of it, on a CPU with AVX2.
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstring>

// What SIMDe 0.7 lacks, or has wrong.
namespace emulated {

template <class To, class From, class Result, class Convert> Result each_lane(const void* from, Convert convert) {
    From before[16];
    To after[16];
    memcpy(before, from, sizeof before);
    for (int i = 0; i < 16; i++) after[i] = convert(before[i]);
    Result result;
    memcpy(&result, after, sizeof result);
    return result;
}

inline __m512 to_floats(__m512i v) { return each_lane<float, int, __m512>(&v, [](int x) { return float(x); }); }
inline __m512i widen(__m128i v) { return each_lane<int, signed char, __m512i>(&v, [](signed char x) { return int(x); }); }
inline __m512i to_ints(__m512 v) { return each_lane<int, float, __m512i>(&v, [](float x) { return _mm_cvtss_si32(_mm_set_ss(x)); }); }

inline __m512 masked_load(unsigned mask, const float* p) {
    __m512 v = {};
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) v[i] = p[i];
    return v;
}

inline void masked_store(float* p, unsigned mask, __m512 v) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) p[i] = v[i];
}

}  // namespace emulated

#undef _mm512_madd_epi16
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtps_epi32
#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtepi32_ps emulated::to_floats
#define _mm512_cvtepi8_epi32 emulated::widen
#define _mm512_cvtps_epi32 emulated::to_ints
#define _mm512_maskz_loadu_ps emulated::masked_load
#define _mm512_mask_storeu_ps emulated::masked_store
