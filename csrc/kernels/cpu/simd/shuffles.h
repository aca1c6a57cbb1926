// Rearrangements of 32-bit lanes, for any width. A *quad* is four lanes: most shuffles are cheap
// only within one.
#pragma once

namespace torchq::cpu::TORCHQ_ISA {

template <int (*source)(int), class V, int... lane>
TORCHQ_INLINE V shuffled(V a, V b, std::integer_sequence<int, lane...>) {
  return TORCHQ_SHUFFLE(V, a, b, source(lane)...);
}

// Lane i of the result is lane source(i) of a followed by b.
template <int (*source)(int), class V>
TORCHQ_INLINE V shuffled(V a, V b) {
  return shuffled<source>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

template <int half>
constexpr int zipped_lane(int lane) {
  return lane / 4 * 4 + 2 * half + lane % 4 / 2 + lane % 2 * kWidth;
}

// Interleaves the first or second halves of two vectors' quads.
template <int half, class V>
TORCHQ_INLINE V zip(V a, V b) {
  return V(shuffled<zipped_lane<half>>(I(a), I(b)));
}

// Reads four lanes from each of kWidth rows. Lane r of columns[c] is lane c of row r.
template <class V>
TORCHQ_INLINE void load_transposed(const void* first_row, int64_t row_bytes, V (&columns)[4]) {
  const auto quads = [&](int row) TORCHQ_INLINE_LAMBDA {
    return V(load_quads(static_cast<const uint8_t*>(first_row) + row * row_bytes, 4 * row_bytes));
  };
  const V a = quads(0), b = quads(1), c = quads(2), d = quads(3);
  columns[0] = zip<0>(zip<0>(a, c), zip<0>(b, d));
  columns[1] = zip<1>(zip<0>(a, c), zip<0>(b, d));
  columns[2] = zip<0>(zip<1>(a, c), zip<1>(b, d));
  columns[3] = zip<1>(zip<1>(a, c), zip<1>(b, d));
}

template <int odd>
constexpr int alternate_quad(int lane) {
  return (lane / 4 * 2 + odd) * 4 + lane % 4;
}

// Lane c of vector r changes places with lane r of vector c.
template <class V>
TORCHQ_INLINE void transpose(V (&v)[kWidth]) {
#pragma GCC unroll 4
  for (int r = 0; r < kWidth; r += 4) {
    const V a = v[r], b = v[r + 1], c = v[r + 2], d = v[r + 3];
    v[r] = zip<0>(zip<0>(a, c), zip<0>(b, d)), v[r + 1] = zip<1>(zip<0>(a, c), zip<0>(b, d));
    v[r + 2] = zip<0>(zip<1>(a, c), zip<1>(b, d)), v[r + 3] = zip<1>(zip<1>(a, c), zip<1>(b, d));
  }
#pragma GCC unroll 2
  for (int distance = 4; distance < kWidth; distance *= 2) {
#pragma GCC unroll 16
    for (int pair = 0; pair < kWidth / 2; ++pair) {
      const int r = pair / distance * 2 * distance + pair % distance;
      const I a = I(v[r]), b = I(v[r + distance]);
      v[r] = V(shuffled<alternate_quad<0>>(a, b)),
      v[r + distance] = V(shuffled<alternate_quad<1>>(a, b));
    }
  }
}

template <int half>
constexpr int zipped_byte(int byte) {
  return byte / 16 * 16 + 8 * half + byte % 16 / 2 + byte % 2 * static_cast<int>(sizeof(Bytes));
}

// Within each quad, byte j of vector i changes places with byte i of vector j.
TORCHQ_INLINE void transpose_bytes(Bytes (&v)[16]) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Bytes zipped[16];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      zipped[2 * i] = shuffled<zipped_byte<0>>(v[i], v[i + 8]);
      zipped[2 * i + 1] = shuffled<zipped_byte<1>>(v[i], v[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) v[i] = zipped[i];
  }
}

template <int odd>
constexpr int alternate_lane(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + odd + lane % 4 / 2 * kWidth;
}

// Takes the same quad of 2 or 4 vectors as one sequence, and sums each `count` consecutive lanes.
template <int count, class V>
TORCHQ_INLINE V sum_in_quads(const V* v) {
  if constexpr (count == 2) {
    const I a = I(v[0]), b = I(v[1]);
    return V(shuffled<alternate_lane<0>>(a, b)) + V(shuffled<alternate_lane<1>>(a, b));
  } else {
    static_assert(count == 4);
    const auto halve = [&](V a, V b) TORCHQ_INLINE_LAMBDA { return zip<0>(a, b) + zip<1>(a, b); };
    return halve(halve(v[0], v[2]), halve(v[1], v[3]));
  }
}

constexpr int lane_of_quad_sum(int lane) { return lane % (kWidth / 4) * 4 + lane / (kWidth / 4); }

// Takes `count` vectors as one sequence, and sums each `count` consecutive lanes of it.
template <int count, class V>
TORCHQ_INLINE V sum_neighbours(const V* v) {
  if constexpr (count == 1) {
    return v[0];
  } else if constexpr (count == 4) {
    const I sums = I(sum_in_quads<4>(v));
    return V(shuffled<lane_of_quad_sum>(sums, sums));
  } else {
    const I a = I(sum_neighbours<count / 2>(v)), b = I(sum_neighbours<count / 2>(v + count / 2));
    return V(evens(a, b)) + V(odds(a, b));
  }
}

}  // namespace torchq::cpu::TORCHQ_ISA
