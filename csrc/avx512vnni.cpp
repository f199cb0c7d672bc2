// Every kernel, for AVX-512 with VNNI (Intel from Cascade Lake on, AMD from Zen 4 on).
#define KERNEL(name) shoestring_avx512vnni_##name
#define VNNI(name) _mm512_##name##_epi32
#define VNNI_ENCODING ""
#include "x86_512.h"

#include "kernels.h"
