// The vector operations of AVX-512 (F, BW, VL). See x86_256.h for their meaning.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
// GCC 12's own header trips these (GCC bug 105593).
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include <cstdint>

namespace {

using Floats = __m512;
using Ints = __m512i;
constexpr int LANES = 16;
constexpr int TILE_VECTORS = 4;  // 6 x 4 sums and their operands take 30 of the 32 registers

inline __mmask16 first(int64_t n) { return __mmask16(n > 0 ? (1u << n) - 1 : 0); }

inline Floats load(const float* p, int64_t left = LANES) { return left >= LANES ? _mm512_loadu_ps(p) : _mm512_maskz_loadu_ps(first(left), p); }
inline void store(float* p, Floats v, int64_t left = LANES) { left >= LANES ? _mm512_storeu_ps(p, v) : _mm512_mask_storeu_ps(p, first(left), v); }
inline Floats keep(Floats v, int64_t left, Floats other) { return left >= LANES ? v : _mm512_mask_mov_ps(other, first(left), v); }

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
inline Floats sub(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
inline Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
inline Floats divide(Floats a, Floats b) { return _mm512_div_ps(a, b); }
inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats root(Floats a) { return _mm512_sqrt_ps(a); }
inline Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats zero_below(Floats v, Floats x, Floats bound) { return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, bound, _CMP_NLT_UQ), v); }

inline Ints load_ints(const void* p) { return _mm512_loadu_si512(p); }
inline void store_ints(void* p, Ints v) { _mm512_storeu_si512(p, v); }
inline Ints splat_int(int32_t x) { return _mm512_set1_epi32(x); }
inline Ints add16(Ints a, Ints b) { return _mm512_add_epi16(a, b); }
inline Ints add32(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
inline Ints max32(Ints a, Ints b) { return _mm512_max_epi32(a, b); }
inline Ints and_bits(Ints a, Ints b) { return _mm512_and_si512(a, b); }
inline Ints or_bits(Ints a, Ints b) { return _mm512_or_si512(a, b); }
inline Ints xor_bits(Ints a, Ints b) { return _mm512_xor_si512(a, b); }
inline Ints mul32(Ints a, Ints b) { return _mm512_mullo_epi32(a, b); }
template <int BITS> inline Ints shift_right(Ints a) { return _mm512_srli_epi32(a, BITS); }
template <int BITS> inline Ints shift_left(Ints a) { return _mm512_slli_epi32(a, BITS); }
inline Ints dot_bytes(Ints unsigned8, Ints signed8) { return _mm512_maddubs_epi16(unsigned8, signed8); }
inline Ints dot_shorts(Ints a, Ints b) { return _mm512_madd_epi16(a, b); }

inline Ints to_ints(Floats v) { return _mm512_cvtps_epi32(v); }
inline Floats to_floats(Ints v) { return _mm512_cvtepi32_ps(v); }
inline Ints bits_of(Floats v) { return _mm512_castps_si512(v); }
inline Floats from_bits(Ints v) { return _mm512_castsi512_ps(v); }

inline void interleave(Ints a, Ints b, Ints& low, Ints& high) {
    low = _mm512_permutex2var_epi32(a, _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23), b);
    high = _mm512_permutex2var_epi32(a, _mm512_setr_epi32(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31), b);
}

inline Ints widen_bytes(const int8_t* p) { return _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))); }
inline void narrow_to_bytes(int8_t* p, Ints v) { _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(v)); }

inline Ints bytes_of(Ints a, Ints b, Ints c, Ints d) {
    const Ints mixed = _mm512_packs_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
    return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), mixed);
}

}  // namespace

#include "x86.h"
