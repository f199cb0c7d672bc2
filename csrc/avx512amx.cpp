// The same as avx512vnni.cpp, but a packed matrix is multiplied with AMX (Intel from Sapphire Rapids on).
#define KERNEL(name) shoestring_avx512amx_##name
#define VNNI(name) _mm512_##name##_epi32
#define VNNI_ENCODING ""
#define MATRIX_UNIT "packed_amx.h"
#include "x86_512.h"

#include "kernels.h"
