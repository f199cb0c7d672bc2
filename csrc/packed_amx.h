// The integer sums of a packed product, by AMX. gemm_packed.h includes this inside its namespace.
//
// A register of tokens takes the same row from each of a band's tiles, so it is full although a tile has only six.
// Registers 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 weights.

struct alignas(64) TileConfig {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {0, 0, 0, 0, 0, 0, 16, 16};
};

// GCC's intrinsics do not tell it which memory they read.
inline void publish(const void* memory) {
#ifdef __GNUC__
    asm volatile("" : : "r"(memory) : "memory");
#endif
}

// sums[tile] = tokens[tile] . panel, over the whole depth of `count` runs.
inline void band_sums(const TokenRun* tokens, Size tiles, Size count, const int8_t* panel, Ints (*sums)[TILE]) {
    static_assert(PACKED_BAND <= 16 && LANES == 16 && PACKED_RUN == 64, "a register has 16 rows of 64 bytes");
    TileConfig config;
    for (int i = 0; i < 6; i++) config.rows[i] = uint8_t(tiles);
    for (Size tile = 0; tile < tiles; tile++)
        for (int i = 0; i < TILE; i++) sums[tile][i] = splat_int(tokens[tile * count].starts[i / TILE_VECTORS]);
    publish(&config), publish(sums);
    _tile_loadconfig(&config);
    const Size token_stride = count * sizeof(TokenRun), sum_stride = sizeof sums[0];
    for (int v = 0; v < TILE_VECTORS; v += 2)
        for (int r = 0; r < TILE_ROWS; r += 2) {
            Ints* const first = sums[0] + r * TILE_VECTORS + v;
            Ints* const second = first + TILE_VECTORS;
            _tile_loadd(0, first, sum_stride);
            _tile_loadd(1, first + 1, sum_stride);
            _tile_loadd(2, second, sum_stride);
            _tile_loadd(3, second + 1, sum_stride);
            for (Size run = 0; run < count; run++) {
                const int8_t* const weights = panel + run * RUN_BYTES + 4 * v * LANES;
                _tile_loadd(4, tokens[run].bytes[r], token_stride);
                _tile_loadd(6, weights, 4 * PANEL);
                _tile_dpbsud(0, 4, 6);
                _tile_loadd(7, weights + 4 * LANES, 4 * PANEL);
                _tile_dpbsud(1, 4, 7);
                _tile_loadd(5, tokens[run].bytes[r + 1], token_stride);
                _tile_dpbsud(2, 5, 6);
                _tile_dpbsud(3, 5, 7);
            }
            _tile_stored(0, first, sum_stride);
            _tile_stored(1, first + 1, sum_stride);
            _tile_stored(2, second, sum_stride);
            _tile_stored(3, second + 1, sum_stride);
        }
    _tile_release();
    publish(sums);
}
