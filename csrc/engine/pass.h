// Adds the stages of one pass of a program to a schedule. pass.cpp keeps its values, and the two
// files beside that add its steps.
#pragma once

#include <deque>

#include "engine/padding.h"
#include "engine/passes.h"
#include "engine/routing.h"

namespace torchq::cpu {

// The same tokens of each sequence of a run. The caches' lengths already count those before them.
struct TokenRange {
  const Run* run;
  Shape sequences;
  int64_t first, count;
};

class Pass {
 public:
  // `outputs` has the memory of each, which the first pass makes.
  Pass(const Program&, const Run&, Schedule&, std::span<float*> outputs, const Passes&,
       const std::optional<Padding>&, int64_t index);
  // The outputs, which are given, get the rows of these tokens alone, one range after another. The
  // runs must stream, and each has its own caches and states.
  Pass(const Program&, Schedule&, std::span<float*> outputs, std::span<const TokenRange>);

  void run();

 private:
  // A value's memory starts at its row `first`, out of all those of the run.
  struct Held {
    Value value;
    int64_t first = 0, all_rows = -1;
  };

  // Attention's result, whose parts are best joined by the step that reads it.
  struct Unjoined {
    int number;
    AttentionParts parts;
    Shape whole;
  };

  // One run's sequences in a step. The pass starts `read` tokens into each.
  struct Member {
    const Run& run;
    Shape whole;
    int64_t read;
    std::vector<Segment> segments;

    KvCache& cache_at(Slot) const;
    Array state_at(Slot, int64_t elements_in_sequence, bool needs_float32) const;
  };

  struct Windowed {
    Value x, output;
    Finishing finishing;
  };

  int64_t share(int64_t count, int64_t units) const { return count / units_ * units; }
  Shape part_of(const Shape& whole) const;
  Shape shape_for(int number, const Shape& whole) const;
  Value part(int number, const Shape& whole) const;
  Value floats(int number, const Shape& whole) const;
  Heads heads(size_t input, int64_t count, int64_t width, const Shape& whole) const;
  Value& hold(int number, const Value&, const Shape& whole);
  Value& make(int number, const Shape& whole);
  float* output(int64_t channels, size_t position = 0);
  void take_inputs(const Shape& sequences);
  void scatter_outputs();
  void join_parts();
  Binding binding_of(const ChainInput&);
  RowSource source(int64_t columns);

  void add(const steps::Rows&);
  void add(const steps::LookUp&);
  void add(const steps::Round&);
  void add(const steps::RoundBlocks&);
  void add(const steps::Linear&);
  void add(const steps::FloatLinear&);
  void add(const steps::Experts&);
  void add(const steps::Product&);
  void add(const steps::Depthwise&);
  void add(const steps::MaxPool&);
  void add(const steps::Mean&);
  bool writes_blocks(const steps::Product&) const;
  Windowed start(const steps::Windowed&, bool is_depthwise, int64_t block = 0);

  void add(const steps::Attention&);
  void add(const steps::WriteCache&);
  void add(const steps::ReadCache&);
  void add(const steps::ShortConvolution&);
  void add(const steps::DeltaRule&);
  void add(const steps::StateSpace&);
  void add_by_length(Attention, float* result);
  std::span<Member> members();
  std::vector<CachedQueries> queries_of(const Member&, const steps::Attention&, const Mask*) const;
  const Run& run_of(int64_t row) const { return ranges_.empty() ? run_ : *runs_of_rows_[row]; }

  const Program& program_;
  const Run& run_;  // with ranges, the first one's
  Schedule& schedule_;
  const std::span<float*> outputs_;
  const Padding* const padding_ = nullptr;
  const std::span<const TokenRange> ranges_;
  const bool streams_ = true;
  const int64_t units_ = 1, begin_ = 0, end_ = 0;  // as engine/passes.h has them
  std::vector<Held> values_;
  std::vector<int64_t> chosen_rows_;      // with padding or ranges; each is a row of its own run
  std::vector<const Run*> runs_of_rows_;  // with ranges
  std::optional<Unjoined> unjoined_;
  std::deque<std::vector<Member>> members_;
  std::vector<Slot> written_;  // the caches that steps so far have added tokens to
  std::shared_ptr<const Routing> routing_;
  int routed_ = -1;

  // The step that is being added.
  size_t index_ = 0;
  const Step* step_ = nullptr;
  Shape whole_, shape_;
  std::vector<const void*> spent_;
};

}  // namespace torchq::cpu
