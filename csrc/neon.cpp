// Every kernel, for 64-bit ARM with the dot product (Apple silicon, Raspberry Pi 5).
#define KERNEL(name) shoestring_neon_##name
#include "neon.h"

#include "kernels.h"
