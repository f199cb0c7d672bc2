// Every kernel, written once against the vector operations of the file that includes this one.
//
// Python owns the memory and checks shapes (src/shoestring/kernels). Threads divide outputs, never a
// sum, so their number cannot change a result. All helpers have internal linkage: the linker must
// never hand one instruction set's copy of an inline function to another.
#pragma once

#include "vector.h"

#include "attention.h"
#include "rows.h"
#include "shorts.h"
#include "update.h"

// These build on the ones above.
#include "coded.h"
#include "hadamard.h"
#include "muon.h"
#include "ternary.h"
#include "weight_gradient.h"

#include "ceilings.h"
