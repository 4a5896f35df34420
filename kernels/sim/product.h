// The arithmetic behind every matrix instruction. One lane does it for the warp, with the CPU's vector instructions.
#pragma once
#include "lanes.h"

namespace sim {
template <class T, int Length = 8> using Vector = T __attribute__((ext_vector_type(Length)));

// A is M by K and B is K by N, where K counts words: of two halves for float sums, or four signed bytes for int sums.
template <int M, int N, int K> struct Operands {
    alignas(32) u32 a[M][K], b[K][N];

    void multiply(float (&d)[M][N]) const {
        auto widen = [](Vector<u32> words) {
            return __builtin_convertvector((Vector<_Float16>)__builtin_convertvector(words, Vector<u16>),
                                           Vector<float>);
        };
        alignas(32) float rows[M][2 * K];
        for (int i = 0; i < M * K / 4; i++) {
            ((Vector<float>*)rows)[i] = __builtin_convertvector(((const Vector<_Float16>*)a)[i], Vector<float>);
        }
        accumulate(d, [&](int m, int k, Vector<u32> words, Vector<float> sum) {
            sum = __builtin_elementwise_fma((Vector<float>)rows[m][2 * k], widen(words), sum);
            return __builtin_elementwise_fma((Vector<float>)rows[m][2 * k + 1], widen(words >> 16), sum);
        });
    }

    void multiply(int (&d)[M][N]) const {
        typedef Vector<short, 16> Pairs;
        accumulate(d, [&](int m, int k, Vector<u32> words, Vector<int> sum) {
            Pairs left = (Pairs)(Vector<u32>)a[m][k], right = (Pairs)words;
            return sum + __builtin_ia32_pmaddwd256(left >> 8, right >> 8) +
                   __builtin_ia32_pmaddwd256(left << 8 >> 8, right << 8 >> 8);
        });
    }

private:
    template <class Sum, class Step> BUILTIN void accumulate(Sum (&d)[M][N], Step step) const {
        for (int n = 0; n < N; n += 8)
            for (int first = 0; first < M; first += 8) {
                Vector<Sum> sums[8] = {};
                for (int k = 0; k < K; k++)
#pragma unroll
                    for (int m = 0; m < 8; m++) sums[m] = step(first + m, k, *(const Vector<u32>*)&b[k][n], sums[m]);
                for (int m = 0; m < 8; m++) *(Vector<Sum>*)&d[first + m][n] = sums[m];
            }
    }
};

template <int Words> struct Fragments { u32 a[Words], b[Words]; };

template <class Sum, int M, int N, int K, int Words, class Place>
__attribute__((noinline, no_sanitize("alignment"))) void multiply_fragments(const Fragments<Words>* offers,
                                                                            Place place) {
    if (lane().warp->present != ~0u) fault("a matrix instruction in part of a warp", nullptr, 0);
    Operands<M, N, K> operands;
#pragma unroll
    for (int from = 0; from < WARP; from++) place(operands, from, offers[from]);
    operands.multiply(*(Sum(*)[M][N])lane().warp->result);
}

// The warp's product, valid until this lane's next exchange. `place(operands, lane, fragments)` is the layout.
template <class Sum, int M, int N, int K, int Words, class Place>
BUILTIN auto product(const Fragments<Words>& own, Place place) -> const Sum (&)[M][N] {
    const Fragments<Words>* offers = exchange(own);
    if (is_first_present()) multiply_fragments<Sum, M, N, K>(offers, place);
    return *(const Sum(*)[M][N])lane().warp->result;
}
}  // namespace sim
