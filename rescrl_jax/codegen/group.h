// What the threads of one run do together. `Layout` in neighbours.py gives the sizes in capitals.
//
// A block is one warp, which holds as many groups as fit. The thread in a group's `lane` owns the
// states at the positions lane, lane + THREADS, ... of the order: one in each of its ROWS.
// A run's threads never read another run's numbers, so a NaN stays in its own run.
#define EACH_ROW _Pragma("unroll UNROLL") for (int row = 0; row < ROWS; ++row)
constexpr int GROUPS = 32 / THREADS;
template <class T> using Shared = T*;  // a value from each state, for all of them to read

struct Group {
    int thread, lane, first;  // the last is the thread in lane 0
    bool is_idle;             // left over after the warp's last group. It mirrors the first, and never writes
    int number;

    FN Group(int thread)
        : thread(thread), lane(thread % THREADS), first(thread < GROUPS * THREADS ? thread - lane : 0),
          is_idle(thread >= GROUPS * THREADS), number(is_idle ? 0 : thread / THREADS) {}

    // A thread with no state in some row works on a copy of the last one.
    FN bool has(int row) const { return row * THREADS + lane < STATES; }
    FN bool owns(int row) const { return !is_idle && has(row); }
    FN int position(int row) const { return smaller(row * THREADS + lane, STATES - 1); }

    template <class T> FN T from(int other, T x) const { return __shfl_sync(~0u, x, first + other); }

    // Every lane gets lane 0's result, so that uniform values stay equal to the last bit.
    template <class T, class F> FN T reduce(T x, F combine) const {
        EACH(level, 0, 5) if (const int reach = 1 << level; reach < THREADS) {
            const T other = from(lane + reach, x);
            if (lane + reach < THREADS) x = combine(x, other);
        }
        return from(0, x);
    }
};

// Solve (I - C) x = b, or its transpose, for K right-hand sides, which x holds at first. A state's row
// of C has the entries `chain` in the `columns`, which are positions.
//
// No entry lies over REACH from the diagonal, and the matrix is block tridiagonal in blocks of
// THREADS rows. It is diagonally dominant, so nothing is pivoted. Gauss-Jordan elimination clears one
// column of blocks after another, in registers, and a pivot's row goes round by shuffles.
template <bool TRANSPOSE, int N, int K, class real>
FN void solve(const Group& g, const real (&chain)[N][ROWS], const int (&columns)[N][ROWS], real (&x)[K][ROWS]) {
    // Registers cannot be indexed, so a block's entries find their places in shared memory.
    __shared__ real block[THREADS][32];
    auto load = [&](real* to, int i, int j) {  // this thread's row of the block (i, j)
        const int row = TRANSPOSE ? j : i, start = (TRANSPOSE ? i : j) * THREADS;
        if (TRANSPOSE) __syncwarp();  // for an idle thread, which reads its twin's column
        EACH(c, 0, THREADS) block[c][g.thread] = real(i == j && c == g.lane);
        if (TRANSPOSE) __syncwarp();
        if (row < ROWS && (TRANSPOSE ? g.owns(row) : g.has(row))) EACH(n, 0, N) {
            const unsigned c = columns[n][row] - start;
            if (c < THREADS) (TRANSPOSE ? block[g.lane][g.first + c] : block[c][g.thread]) -= chain[n][row];
        }
        if (TRANSPOSE) __syncwarp();
        EACH(c, 0, THREADS) to[c] = block[c][TRANSPOSE ? g.first + g.lane : g.thread];
    };
    auto rhs = [&](int k, int row) { return row < ROWS && g.has(row) ? x[k][row] : real(0); };
    // Work on what lies past the last state can be left out only where the row is a constant.
    auto exists = [](int row, int c) { return UNROLL < ROWS || row * THREADS + c < STATES; };

    constexpr int KEPT = REACH < THREADS ? REACH : THREADS;
    real factors[ROWS][KEPT];                  // what each row keeps of the block to its right
    real own[2 * THREADS], next[2 * THREADS];  // this row and the one below, from this row's block on
    real own_rhs[K], next_rhs[K];
    load(own, 0, 0);
    EACH(k, 0, K) own_rhs[k] = rhs(k, 0);
    EACH_ROW {
        load(own + THREADS, row, row + 1), load(next, row + 1, row), load(next + THREADS, row + 1, row + 1);
        EACH(k, 0, K) next_rhs[k] = rhs(k, row + 1);
        real scale = 1;
        EACH(j, 0, THREADS) if (exists(row, j)) {
            const real inverse = 1 / g.from(j, own[j]);
            const real own_share = g.lane == j ? real(0) : own[j] * inverse, next_share = next[j] * inverse;
            const bool reaches_next = j + REACH >= THREADS;
            if (g.lane == j) scale = inverse;
            EACH(c, j + 1, 2 * THREADS) if (c <= j + REACH && exists(row, c)) {
                const real entry = g.from(j, own[c]);
                own[c] -= own_share * entry;
                if (reaches_next) next[c] -= next_share * entry;
            }
            EACH(k, 0, K) {
                const real entry = g.from(j, own_rhs[k]);
                own_rhs[k] -= own_share * entry;
                if (reaches_next) next_rhs[k] -= next_share * entry;
            }
        }
        EACH(k, 0, K) x[k][row] = own_rhs[k] * scale, own_rhs[k] = next_rhs[k];
        EACH(c, 0, KEPT) factors[row][c] = own[THREADS + c] * scale;
        EACH(c, 0, THREADS) own[c] = next[THREADS + c];
    }

    _Pragma("unroll UNROLL") for (int row = ROWS - 2; row >= 0; --row) EACH(k, 0, K) {
        const real below = x[k][row + 1];
        real value = x[k][row];
        EACH(c, 0, KEPT) if (exists(row + 1, c)) value -= factors[row][c] * g.from(c, below);
        x[k][row] = value;
    }
}
