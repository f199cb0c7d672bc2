// Every kernel, for AVX-512 (F, BW, VL).
#define KERNEL(name) shoestring_avx512_##name
#include "x86_512.h"

#include "kernels.h"
