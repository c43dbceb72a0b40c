// Scalar operations that XLA defines otherwise than C++: integers wrap, division never traps, and a
// maximum keeps a NaN.
#define FN __device__ __forceinline__
#define EACH(i, from, to) _Pragma("unroll") for (int i = from; i < to; ++i)
using i64 = long long;
using u64 = unsigned long long;

template <class To, class From> FN To bit_cast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
template <class T> constexpr bool IS_REAL = T(0.5) != 0;
template <class T> FN T as_unsigned(T x) { return x; }
FN unsigned as_unsigned(int x) { return x; }
FN u64 as_unsigned(i64 x) { return x; }

template <class T> FN T plus(T a, T b) { return as_unsigned(a) + as_unsigned(b); }
template <class T> FN T minus(T a, T b) { return as_unsigned(a) - as_unsigned(b); }
template <class T> FN T times(T a, T b) { return as_unsigned(a) * as_unsigned(b); }
template <class T> FN T negated(T a) { return -as_unsigned(a); }
template <class T> FN T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> FN T smaller(T a, T b) { return a < b || a != a ? a : b; }
template <class T> FN T inverted(T a) { return ~a; }
FN bool inverted(bool a) { return !a; }
template <class T> FN T shifted_left(T a, T b) { return as_unsigned(b) < 8 * sizeof a ? as_unsigned(a) << b : 0; }
template <class T> FN T shifted_right(T a, T b) { return as_unsigned(b) < 8 * sizeof a ? as_unsigned(a) >> b : 0; }

template <class T> FN T magnitude(T a) {
    if constexpr (IS_REAL<T>) return fabs(a);
    else return a < 0 ? negated(a) : a;
}
template <class T> FN T quotient(T a, T b) {
    if constexpr (IS_REAL<T>) return a / b;
    else return b == 0 ? T(-1) : b < 0 && b == T(-1) ? negated(a) : a / b;
}
template <class T> FN T remainder_of(T a, T b) {
    if constexpr (IS_REAL<T>) return fmod(a, b);
    else return minus(a, times(quotient(a, b), b));
}

// Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw 2011), of the counter (0, count).
FN u64 threefry(u64 key, unsigned count) {
    const unsigned high = key >> 32, low = key, keys[3] = {high, low, high ^ low ^ 0x1BD11BDAu};
    constexpr int turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    unsigned a = high, b = count + low;
    EACH(i, 0, 20) {
        a += b;
        b = (b << turns[i % 8] | b >> (32 - turns[i % 8])) ^ a;
        if (i % 4 == 3) a += keys[(i / 4 + 1) % 3], b += keys[(i / 4 + 2) % 3] + i / 4 + 1;
    }
    return u64(a) << 32 | b;
}
