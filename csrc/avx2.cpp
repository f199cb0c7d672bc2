// Every kernel, for AVX2 with FMA.
#define KERNEL(name) shoestring_avx2_##name
#define SLOW_MULTIPLIER  // these CPUs add and load integers faster than they multiply them
#include "x86_256.h"

#include "kernels.h"
