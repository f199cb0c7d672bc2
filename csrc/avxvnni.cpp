// Every kernel, for AVX2 with AVX-VNNI (Intel from Alder Lake on).
#define KERNEL(name) shoestring_avxvnni_##name
#define VNNI(name) _mm256_##name##_avx_epi32
#define VNNI_ENCODING "%{vex%} "  // without it, the assembler writes the AVX-512 form
#include "x86_256.h"

#include "kernels.h"
