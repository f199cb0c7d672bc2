// Every kernel, written once against the vector operations of the file that includes this one.
//
// Python owns the memory and checks shapes (src/shoestring/kernels). Threads divide outputs, never a
// sum, so their number cannot change a result. All helpers have internal linkage: the linker must
// never hand one instruction set's copy of an inline function to another.
#pragma once

#include "vector.h"

#include "attention.h"
#include "gemm_driver.h"
#include "rows.h"
#include "update.h"

// These build on the ones above.
#include "gemm_i8.h"
#include "coded.h"
#include "hadamard.h"
#include "gemm_i16.h"
#include "ternary.h"
#ifdef SLOW_MULTIPLIER
#include "ternary_tables.h"
#else
#include "ternary_tiles.h"
#endif

// And these on those.
#include "ceilings.h"
#include "muon.h"
#include "weight_gradient.h"
