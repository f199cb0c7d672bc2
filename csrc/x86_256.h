// The vector operations of AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace {

using Floats = __m256;
using Ints = __m256i;
constexpr int LANES = 8;
constexpr int TILE_VECTORS = 2;  // 6 x 2 sums and their operands fill the 16 registers

inline Ints first(int64_t n) { return _mm256_cmpgt_epi32(_mm256_set1_epi32(int(n)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)); }

// `left` counts the values that remain in the row; lanes past it read as zero and are not written.
inline Floats load(const float* p, int64_t left = LANES) { return left >= LANES ? _mm256_loadu_ps(p) : _mm256_maskload_ps(p, first(left)); }
inline void store(float* p, Floats v, int64_t left = LANES) { left >= LANES ? _mm256_storeu_ps(p, v) : _mm256_maskstore_ps(p, first(left), v); }
inline Floats keep(Floats v, int64_t left, Floats other) { return left >= LANES ? v : _mm256_blendv_ps(other, v, _mm256_castsi256_ps(first(left))); }

inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
inline Floats sub(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
inline Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
inline Floats divide(Floats a, Floats b) { return _mm256_div_ps(a, b); }
inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats root(Floats a) { return _mm256_sqrt_ps(a); }
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }  // b if either is NaN
inline Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats zero_below(Floats v, Floats x, Floats bound) { return _mm256_and_ps(v, _mm256_cmp_ps(x, bound, _CMP_NLT_UQ)); }

inline Ints load_ints(const void* p) { return _mm256_loadu_si256(static_cast<const Ints*>(p)); }
inline void store_ints(void* p, Ints v) { _mm256_storeu_si256(static_cast<Ints*>(p), v); }
inline Ints splat_int(int32_t x) { return _mm256_set1_epi32(x); }
inline Ints add16(Ints a, Ints b) { return _mm256_add_epi16(a, b); }
inline Ints add32(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
inline Ints max32(Ints a, Ints b) { return _mm256_max_epi32(a, b); }
inline Ints and_bits(Ints a, Ints b) { return _mm256_and_si256(a, b); }
inline Ints or_bits(Ints a, Ints b) { return _mm256_or_si256(a, b); }
inline Ints xor_bits(Ints a, Ints b) { return _mm256_xor_si256(a, b); }
inline Ints mul32(Ints a, Ints b) { return _mm256_mullo_epi32(a, b); }
template <int BITS> inline Ints shift_right(Ints a) { return _mm256_srli_epi32(a, BITS); }
template <int BITS> inline Ints shift_left(Ints a) { return _mm256_slli_epi32(a, BITS); }
inline Ints dot_bytes(Ints unsigned8, Ints signed8) { return _mm256_maddubs_epi16(unsigned8, signed8); }
inline Ints dot_shorts(Ints a, Ints b) { return _mm256_madd_epi16(a, b); }

inline Ints to_ints(Floats v) { return _mm256_cvtps_epi32(v); }  // to nearest, ties to even
inline Floats to_floats(Ints v) { return _mm256_cvtepi32_ps(v); }
inline Ints bits_of(Floats v) { return _mm256_castps_si256(v); }
inline Floats from_bits(Ints v) { return _mm256_castsi256_ps(v); }

// The lanes of a and b in turn: `low` from their first halves, and `high` from their second.
inline void interleave(Ints a, Ints b, Ints& low, Ints& high) {
    const Ints first = _mm256_unpacklo_epi32(a, b), second = _mm256_unpackhi_epi32(a, b);
    low = _mm256_permute2x128_si256(first, second, 0x20), high = _mm256_permute2x128_si256(first, second, 0x31);
}

// The loads do what crosses the halves of a register, which is slow on AMD.
#define OWN_TRANSPOSE
inline void transpose_words(const void* from, int64_t from_stride, void* to, int64_t to_stride) {
    for (int half = 0; half < 2; half++) {
        const auto rows = [=](int i) {
            const auto row = [=](int r) { return reinterpret_cast<const __m128i*>(static_cast<const char*>(from) + 4 * r * from_stride + 16 * half); };
            return _mm256_loadu2_m128i(row(i + 4), row(i));
        };
        const auto put = [=](int i, Ints v) { store_ints(static_cast<char*>(to) + 4 * (4 * half + i) * to_stride, v); };
        const Ints a = rows(0), b = rows(1), c = rows(2), d = rows(3);
        const Ints ab = _mm256_unpacklo_epi32(a, b), cd = _mm256_unpacklo_epi32(c, d), late_ab = _mm256_unpackhi_epi32(a, b), late_cd = _mm256_unpackhi_epi32(c, d);
        put(0, _mm256_unpacklo_epi64(ab, cd)), put(1, _mm256_unpackhi_epi64(ab, cd));
        put(2, _mm256_unpacklo_epi64(late_ab, late_cd)), put(3, _mm256_unpackhi_epi64(late_ab, late_cd));
    }
}

inline Ints widen_bytes(const int8_t* p) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))); }
inline void narrow_to_bytes(int8_t* p, Ints v) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packs_epi16(shorts, shorts));
}

// The lanes of four vectors, in order, as the bytes of one.
inline Ints bytes_of(Ints a, Ints b, Ints c, Ints d) {
    const Ints mixed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
    return _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

}  // namespace

#include "x86.h"
