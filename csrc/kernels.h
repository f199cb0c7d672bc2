// Every kernel, written once against the vector operations of the file that includes this one.
//
// Python owns the memory and checks shapes (src/shoestring/kernels). Threads divide outputs, never a
// sum, so their number cannot change a result. All helpers have internal linkage: the linker must
// never hand one instruction set's copy of an inline function to another.
#pragma once

#include "vector.h"

#include "convolution.h"
#include "dropout.h"
#include "gemm_driver.h"
#include "gemm_f32.h"
#include "ggml_blocks.h"
#include "ggml_quantize.h"
#include "layer_norm.h"
#include "recurrence.h"
#include "rotation.h"
#include "rows.h"
#include "sparse.h"
#include "update.h"

// These build on the ones above.
#include "activations.h"
#include "attention.h"
#include "gemm_i8.h"
#include "packed_rounding.h"
#include "state_8bit.h"
#include "hadamard.h"
#include "gemm_i16.h"
#include "ternary.h"
#ifdef SLOW_MULTIPLIER
#include "ternary_tables.h"
#else
#include "ternary_tiles.h"
#endif

// And these on those.
#include "cached_attention.h"
#include "frozen_rows.h"
#include "gemm_packed.h"
#include "lora_gradients.h"
#include "muon.h"
#include "fp8.h"
#include "weight_gradient.h"

#include "ceilings.h"
