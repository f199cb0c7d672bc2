// Every kernel, for AVX2 with FMA.
#define KERNEL(name) shoestring_avx2_##name
#include "x86_256.h"

#include "kernels.h"
