// What the programs here share. They use no torch, so they also run under an emulator.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "core/layout.h"

#define CHECK(condition)                                                    \
  if (!(condition)) {                                                       \
    fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
    exit(1);                                                                \
  }

// A random shape and block shape, with each element's block worked out the plain way.
struct Example {
  explicit Example(std::mt19937& random) {
    constexpr int64_t kSizes[] = {1, 2, 3, 4, 7, 8, 16, 17, 32, 48, 100, 128, 257, 1024, 9001};
    const auto pick = [&] { return kSizes[random() % std::size(kSizes)]; };
    for (int rank = 1 + random() % 4; rank > 0; --rank) {
      const int64_t size = pick();
      if (size * block_of.size() > 50000) continue;
      const torchq::Dim dim{size, random() % 3 == 0 ? 1 : torchq::lesser(size, pick())};
      layout.append(dim);
      std::vector<int64_t> finer;
      for (const int64_t outer : block_of) {
        for (int64_t i = 0; i < size; ++i) finer.push_back(outer * dim.blocks() + i / dim.block);
      }
      block_of = finer;
      blocks *= dim.blocks();
    }
  }

  int64_t elements() const { return block_of.size(); }

  torchq::Layout layout;
  std::vector<int64_t> block_of{0};
  int64_t blocks = 1;
};
