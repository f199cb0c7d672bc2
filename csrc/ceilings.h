// How fast the cores can multiply at all: each kind of tile, over and over, on operands in the first cache.
#pragma once

// kind: 0 for floats, 1 for 16-bit integers, 2 for ternary weights, 3 for 8-bit integers, 4 for a packed matrix.
// Returns the operations done by all threads.
EXPORT double KERNEL(spin_tiles)(Size threads, Size kind, Size repeats) {
    constexpr Size WORDS = 64;
    std::atomic<Size> total{0};
    parallel_for(threads, threads, 1, [=, &total](Size) {
        Size products = 0;
        alignas(64) float floats[WORDS * PANEL] = {}, results[TILE_ROWS * PANEL] = {};
        alignas(64) int32_t words[8192] = {};
        Ints sums[64] = {};
        Floats totals[TILE] = {};
        const TokenRun runs[4 * WORDS / PACKED_RUN] = {};
        const int8_t* const bytes = reinterpret_cast<const int8_t*>(words);
        const Wishes wishes;
        for (volatile Size i = 0; i < repeats; i = i + 1) {
            if (kind == 0) float_tile<TILE_VECTORS>(floats, WORDS, 1, floats, PANEL, TILE_ROWS, WORDS, false, results, PANEL);
            if (kind == 1) fastest_short_tile(words, words, words, WORDS, wishes.lines, sums);
            if (kind == 3) byte_tile<1, TILE_ROWS>(words, words, floats, words, WORDS, wishes.lines, totals);
            if (kind == 4) packed_tile(runs, bytes, 4 * WORDS / PACKED_RUN, false, bytes, sums);
            products += kind == 2 ? spin_ternary(words, wishes.lines, sums) : TILE_ROWS * PANEL * WORDS * least(kind + 1, 4);
        }
        total += products;
    });
    return 2.0 * double(total);
}
