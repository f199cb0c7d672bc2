// The same as neon.cpp, but a packed matrix is multiplied with i8mm (Apple from M2 on, Graviton from 3 on).
#define KERNEL(name) shoestring_neoni8mm_##name
#define MATRIX_UNIT "packed_i8mm.h"
#include "neon.h"

#include "kernels.h"
