// Walks the CUDA kernels' index mappings on the host: each element once, and in the right block.
#include <algorithm>

#include "check.h"
#include "kernels/cuda/indexing.h"

using namespace torchq;
using namespace torchq::cuda;

struct Coverage {
  explicit Coverage(const Example& example) : example(example), visits(example.elements()) {}
  ~Coverage() { CHECK(std::count(visits.begin(), visits.end(), 1) == example.elements()); }

  void visit(int64_t element, int64_t block) {
    CHECK(element >= 0 && element < example.elements() && example.block_of[element] == block);
    ++visits[element];
  }

  const Example& example;
  std::vector<int> visits;
};

void check_places(const Example& example, const Indexer& indexer) {
  for (int64_t element = 0; element < example.elements(); ++element) {
    const Place place = indexer.place_of(element);
    CHECK(place.block == example.block_of[element]);
    CHECK(place.row_end > element && place.row_end <= example.elements());
    CHECK(place.row_end == element + 1 || indexer.place_of(element + 1).row_end == place.row_end);
    CHECK(example.block_of[place.row_end - 1] == place.block);
  }
}

template <int W>
void check_chunks(const Example& example, const Indexer& indexer) {
  Coverage coverage(example);
  const Chunks<W> chunks(indexer);
  const Teams teams(indexer.blocks, ceil_div(chunks.per_block, 2), kThreads);
  for (int64_t thread_block = 0; thread_block < teams.thread_blocks(); ++thread_block) {
    for (int thread = 0; thread < teams.threads(); ++thread) {
      const int64_t block = teams.task(thread_block, thread);
      if (block >= teams.tasks) continue;
      // Kernels ask for chunks past the last one, too.
      for (int64_t c = teams.member(thread); c < 2 * chunks.per_block + 1; c += teams.size) {
        const Span span = chunks.span(indexer, indexer.box_of(block), c);
        CHECK(span.count == 0 || span.start / W == (span.start + span.count - 1) / W);
        for (int i = 0; i < span.count; ++i) coverage.visit(span.start + i, block);
      }
    }
  }
}

template <int W>
int check_columns(const Example& example, const Indexer& indexer, int64_t parts) {
  if (!Columns<W>::suit(indexer)) return 0;
  Coverage coverage(example);
  const Columns<W> columns(indexer, parts);
  for (int64_t task = 0; task < columns.tasks; ++task) {
    const auto [first_block, part] = columns.task(task);
    for (int64_t row = part; row < indexer.rows + 4 * parts; row += parts) {
      const Span span = columns.span(indexer, indexer.box_of(first_block), row);
      for (int i = 0; i < span.count; ++i) coverage.visit(span.start + i, first_block + i);
    }
  }
  return 1;
}

void check_large_numbers() {
  std::mt19937_64 random;
  for (int i = 0; i < 1'000'000; ++i) {
    const int64_t divisor = (random() >> (2 + random() % 62)) + 1;
    const int64_t multiple = (random() >> 1) / divisor * divisor;
    for (const int64_t n : {multiple, greater<int64_t>(multiple - 1, 0), INT64_MAX}) {
      CHECK(Divider(divisor).quotient(n) == n / divisor);
    }
  }
  Layout layout;
  layout.append({100'000, 3});
  layout.append({70'001, 32});
  const Indexer indexer(layout);
  CHECK(indexer.place_of(int64_t{100'000} * 70'001 - 1).block == indexer.blocks - 1);
  CHECK(indexer.box_of(indexer.blocks - 1).origin == int64_t{99'999} * 70'001 + 69'984);
}

int main() {
  check_large_numbers();
  std::mt19937 random;
  int by_columns = 0;
  for (int i = 0; i < 1000; ++i) {
    const Example example(random);
    const Indexer indexer(example.layout);
    CHECK(indexer.elements == example.elements() && indexer.blocks == example.blocks);
    check_places(example, indexer);
    check_chunks<1>(example, indexer);
    check_chunks<4>(example, indexer);
    check_chunks<16>(example, indexer);
    check_columns<1>(example, indexer, 1 + i % 5);
    by_columns += check_columns<8>(example, indexer, 1 + i % 5);
  }
  CHECK(by_columns > 50);
}
