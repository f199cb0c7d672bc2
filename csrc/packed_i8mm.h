// The integer sums of a packed product, by ARM's i8mm. gemm_packed.h includes this inside its namespace.
//
// One instruction multiplies two tokens by two columns, over a depth of 8.

inline void tile_sums(const TokenRun* tokens, Size count, const int8_t* panel, Ints* sums) {
    Ints squares[TILE_ROWS / 2][2 * TILE_VECTORS];  // two tokens by two columns each
    UNROLL for (int p = 0; p < TILE_ROWS / 2; p++)
        UNROLL for (int c = 0; c < 2 * TILE_VECTORS; c++) squares[p][c] = splat_int(0);
    for (const TokenRun* const end = tokens + count; tokens != end; tokens++)
        for (Size k = 0; k < PACKED_RUN; k += 8, panel += 8 * PANEL) {
            int8x16_t pairs[TILE_ROWS / 2];
            UNROLL for (int p = 0; p < TILE_ROWS / 2; p++)
                pairs[p] = vcombine_s8(vld1_s8(tokens->bytes[2 * p] + k), vld1_s8(tokens->bytes[2 * p + 1] + k));
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                Ints columns[2];
                interleave(load_ints(panel + 4 * v * LANES), load_ints(panel + 4 * (PANEL + v * LANES)), columns[0], columns[1]);
                UNROLL for (int p = 0; p < TILE_ROWS / 2; p++)
                    UNROLL for (int half = 0; half < 2; half++)
                        squares[p][2 * v + half] = vmmlaq_s32(squares[p][2 * v + half], pairs[p], vreinterpretq_s8_s32(columns[half]));
            }
        }
    UNROLL for (int p = 0; p < TILE_ROWS / 2; p++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const Ints left = squares[p][2 * v], right = squares[p][2 * v + 1];
            sums[2 * p * TILE_VECTORS + v] = vcombine_s32(vget_low_s32(left), vget_low_s32(right));
            sums[(2 * p + 1) * TILE_VECTORS + v] = vcombine_s32(vget_high_s32(left), vget_high_s32(right));
        }
}

// sums[tile] = tokens[tile] . panel, over the whole depth of `count` runs.
inline void band_sums(const TokenRun* tokens, Size tiles, Size count, const int8_t* panel, Ints (*sums)[TILE]) {
    for (Size tile = 0; tile < tiles; tile++) tile_sums(tokens + tile * count, count, panel, sums[tile]);
}
