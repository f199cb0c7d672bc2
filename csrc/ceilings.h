// How fast the cores can multiply at all: each kind of tile, over and over, on operands in the first cache.
#pragma once

// kind: 0 for floats, 1 for 16-bit integers, 2 for bytes times codes. Returns the operations done by all threads.
EXPORT double KERNEL(spin_tiles)(Size threads, Size kind, Size repeats) {
    constexpr Size WORDS = 64;
#pragma omp parallel for num_threads(int(threads))
    for (Size thread = 0; thread < threads; thread++) {
        alignas(64) float floats[WORDS * PANEL] = {}, products[TILE_ROWS * PANEL] = {};
        alignas(64) int32_t words[WORDS * PANEL] = {};
        Ints sums[TILE] = {};
        const Wishes wishes;
        const int8_t* rows[TILE_ROWS];
        for (int r = 0; r < TILE_ROWS; r++) rows[r] = reinterpret_cast<const int8_t*>(words + r * WORDS);
        for (volatile Size i = 0; i < repeats; i = i + 1) {
            if (kind == 0) float_tile<TILE_VECTORS>(floats, WORDS, 1, floats, PANEL, TILE_ROWS, WORDS, false, products, PANEL);
            if (kind == 1) short_tile<1, TILE_ROWS>(words, words, WORDS, wishes.lines, sums);
            if (kind == 2) ternary_tile(rows, reinterpret_cast<const uint8_t*>(words), 0, 4 * WORDS, wishes.lines, sums);
        }
    }
    return 2.0 * double(threads * repeats) * double(TILE_ROWS * PANEL * WORDS << kind);
}
