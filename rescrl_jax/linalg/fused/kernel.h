// Build and solve (I - gamma P_pi) x = rhs, or its transpose, with one thread for each run.
//
// The matrix is diagonally dominant, so nothing is pivoted. A row is built in registers, reduced by
// the rows above it, and scaled to a pivot of 1. Those rows lie in shared memory. Threads share no
// data and never wait for each other, so a CPU runs this same code one run after another.
//
// The last axis of every array is the run, or has length 1 if all runs share the array. So the
// threads of a warp read adjacent numbers. `variant.py` declares the constants in capitals.

#if defined(__CUDA_ARCH__)
__shared__ real held_by_block[HELD * THREADS];
real* const held = held_by_block + threadIdx.x;
constexpr int HELD_STRIDE = THREADS;
#else
real held[HELD];
constexpr int HELD_STRIDE = 1;
#endif

#define HELD_AT(i) held[(i) * HELD_STRIDE]
#define AT(array, i) array.data[(size_t)(i) * array.shape[1] + (array.shape[1] > 1 ? run : 0)]

const real gamma = AT(discount, 0);
real right[COLUMNS];

if constexpr (!BANDED) {
    // Row i keeps its entries to the right of the diagonal, and then its right-hand sides.
    auto start_of = [](int i) { return i * (STATES - 1 + COLUMNS) - i * (i - 1) / 2; };

#pragma unroll 1
    for (int i = 0; i < STATES; ++i) {
        real row[STATES];
#pragma unroll
        for (int t = 0; t < STATES; ++t) row[t] = real(t == i);
#pragma unroll 1
        for (int a = 0; a < ACTIONS; ++a) {
#pragma unroll
            for (int t = 0; t < STATES; ++t) {
                const int pair = (TRANSPOSE ? t : i) * ACTIONS + a;
                row[t] -= gamma * AT(policy, pair) * AT(weights, pair * STATES + (TRANSPOSE ? i : t));
            }
        }
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) right[k] = AT(rhs, i * COLUMNS + k);

        // Unrolled, so that `row` is only ever indexed by constants and stays in registers.
        real inverse = 0;
#pragma unroll
        for (int p = 0; p < STATES; ++p) {
            if (p == i) inverse = real(1) / row[p];
            if (p >= i) continue;
            const int above = start_of(p) - p - 1;
#pragma unroll
            for (int t = p + 1; t < STATES; ++t) row[t] -= row[p] * HELD_AT(above + t);
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k) right[k] -= row[p] * HELD_AT(above + STATES + k);
        }
        const int own = start_of(i) - i - 1;
#pragma unroll
        for (int t = 1; t < STATES; ++t)
            if (t > i) HELD_AT(own + t) = row[t] * inverse;
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) HELD_AT(own + STATES + k) = right[k] * inverse;
    }

#pragma unroll 1
    for (int i = STATES - 1; i >= 0; --i) {
        const int own = start_of(i) - i - 1;
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) right[k] = HELD_AT(own + STATES + k);
        for (int t = i + 1; t < STATES; ++t) {
            const int solved = start_of(t) - t - 1 + STATES;
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k) right[k] -= HELD_AT(own + t) * HELD_AT(solved + k);
        }
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k)
            AT(solution, i * COLUMNS + k) = HELD_AT(own + STATES + k) = right[k];
    }
} else {
    // Only the last WIDTH rows are needed, and they take turns in shared memory. Back substitution
    // needs them all, so each is also written to `factors`. The tables are those of `banded.py`.
    constexpr int SLOTS = WIDTH + 1, LENGTH = WIDTH + COLUMNS;
    auto start_of = [](int i) { return (i + WIDTH) % WIDTH * LENGTH; };
    auto entry = [&](int flat) {
        const int state = flat / NEIGHBOURS, neighbour = flat % NEIGHBOURS;
        real sum = 0;
        if (neighbour == NEIGHBOURS - 1) return sum;
        for (int pair = state * ACTIONS; pair < (state + 1) * ACTIONS; ++pair)
            sum += AT(policy, pair) * AT(weights, pair * NEIGHBOURS + neighbour);
        return -gamma * sum;
    };
    for (int i = 0; i < HELD; ++i) HELD_AT(i) = 0;

#pragma unroll 1
    for (int i = 0; i < STATES; ++i) {
        real row[2 * WIDTH + 1];  // from position i - WIDTH to i + WIDTH
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
            const int p = i - WIDTH + j;
            row[j] = p < 0 ? real(0) : entry(AT(down, p * SLOTS + i % SLOTS));
        }
#pragma unroll
        for (int j = 0; j <= WIDTH; ++j)
            row[WIDTH + j] = real(j == 0) + entry(AT(across, i * SLOTS + (i + j) % SLOTS));
        const int state = AT(order, i);
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) right[k] = AT(rhs, state * COLUMNS + k);

#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
            const int above = start_of(i + j);
#pragma unroll
            for (int c = 0; c < WIDTH; ++c) row[j + 1 + c] -= row[j] * HELD_AT(above + c);
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k) right[k] -= row[j] * HELD_AT(above + WIDTH + k);
        }
        const real inverse = real(1) / row[WIDTH];
        const int own = start_of(i);
#pragma unroll
        for (int c = 0; c < WIDTH; ++c)
            AT(factors, i * WIDTH + c) = HELD_AT(own + c) = row[WIDTH + 1 + c] * inverse;
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k)
            AT(solution, state * COLUMNS + k) = HELD_AT(own + WIDTH + k) = right[k] * inverse;
    }

    for (int i = 0; i < HELD; ++i) HELD_AT(i) = 0;
#pragma unroll 1
    for (int i = STATES - 1; i >= 0; --i) {
        const int state = AT(order, i);
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) right[k] = AT(solution, state * COLUMNS + k);
#pragma unroll
        for (int c = 0; c < WIDTH; ++c) {
            const real factor = AT(factors, i * WIDTH + c);
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k) right[k] -= factor * HELD_AT(start_of(i + 1 + c) + k);
        }
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k)
            AT(solution, state * COLUMNS + k) = HELD_AT(start_of(i) + k) = right[k];
    }
}

#undef AT
#undef HELD_AT
