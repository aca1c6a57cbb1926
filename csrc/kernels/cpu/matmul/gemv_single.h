// For a single row of int8, which has too few products to hide the transposing of the codes. This
// takes dot products along the stored bytes, and transposes only their sums, one for each run.
//
// A task's rows are one stream of runs, and the input goes round and round to meet them. A *step*
// is as many runs as a vector has lanes:
//
//   stored rows   | a0 a1 a2 | b0 b1 b2 | c0 c1 ...
//   input         | x0 x1 x2 | x0 x1 x2 | x0 x1 ...
//   sums            a0 a1 a2   b0 b1 b2   c0 c1 ...    ->    | a0 b0 c0 ... | a1 b1 c1 ...
//
// Integer sums are exact, so the result has the same bits as in the other kernels.
#pragma once

#include "kernels/cpu/matmul/gemv.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class Fields>
class SingleRow {
  using Order = Segments<Fields>;
  using Chunk = typename Order::Chunk;
  using Field = typename Fields::Field;
  static constexpr int kCodesInRun = Fields::kCodesInRun,
                       kRunBytes = kCodesInRun * Fields::kBits / 8;
  static constexpr int kLanesInRun = kCodesInRun / Fields::kCodesInLane;
  static constexpr int kRunsInChunk = Order::kChunk / kCodesInRun;

  // The input again, after its chunks: each field's lanes, and then each run's sum. All go on for a
  // step beyond the row's end.
  struct Cycle {
    Cycle(const LinearArgs& args, uint8_t* arranged)
        : runs(args.weights.columns / kCodesInRun),
          stride(round_up(runs + kWidth, kWidth) * kLanesInRun),
          lanes(reinterpret_cast<int32_t*>(arranged + round_up(Order::arranged_bytes(args), 64))),
          sums(reinterpret_cast<float*>(lanes + Fields::kFields * stride)) {}

    const int64_t runs, stride;
    int32_t* const lanes;
    float* const sums;
  };

 public:
  static bool serves(const LinearArgs& args) {
    return args.rows == 1 && args.weights.columns % kCodesInRun == 0;
  }

  static LinearPlan plan(const LinearArgs& args) {
    LinearPlan plan = FewRows<Fields>::plan(args);
    const int64_t runs = args.weights.columns / kCodesInRun + 2 * kWidth;
    return {arrange, multiply, plan.tasks,
            plan.arranged_bytes + 64 + 4 * runs * (Fields::kFields * kLanesInRun + 1),
            plan.scratch_bytes + runs * int64_t{sizeof(F)}};
  }

 private:
  static void arrange(const LinearJob& job, int64_t first_row, int64_t end_row) {
    Order::arrange(job, first_row, end_row);
    const Cycle cycle(job, job.arranged);
    const bool is_plain = Order::is_plain(job.weights);
    for (int64_t to = 0, from = 0; to < cycle.runs + kWidth;
         ++to, from = from + 1 == cycle.runs ? 0 : from + 1) {
      const Chunk& chunk = reinterpret_cast<Chunk*>(job.arranged)[from / kRunsInChunk];
      const auto* run =
          reinterpret_cast<const int32_t*>(chunk.elements + from % kRunsInChunk * kCodesInRun);
      unrolled<Fields::kFields>([&](int f) TORCHQ_INLINE_LAMBDA {
        memcpy(cycle.lanes + f * cycle.stride + to * kLanesInRun, run + f * kLanesInRun,
               4 * kLanesInRun);
      });
      if (!is_plain) cycle.sums[to] = chunk.sums[from % kRunsInChunk];
    }
  }

  static void multiply(const LinearJob& job, int64_t task, int64_t end_task, uint8_t* scratch) {
    const WeightMatrix& weights = job.weights;
    const GroupReader reader = Order::reader_of(weights);
    GroupRing groups(reader, scratch);
    const Cycle cycle(job, job.arranged);
    F* const sums = reinterpret_cast<F*>(scratch + GroupRing::scratch_bytes(weights));
    const bool scales_runs =
        weights.block_columns == kCodesInRun && reader.groups > 1 && reader.has_stored_vectors();
    // The other kernel takes the tasks that would read beyond the matrix.
    const int64_t whole = (weights.rows - (Fields::kBytesBeyond != 0) * 2) / kWidth;
    for (; task < lesser(end_task, whole); ++task) {
      const int64_t first = task * kWidth;
      prefetch_outputs(job, 0, 1, first, kWidth);
      F total;
      if (scales_runs) {
        sum_runs(job, cycle, first, sums,
                 [&](I dots, int64_t index, int64_t run) TORCHQ_INLINE_LAMBDA {
                   const F input_sums = load(cycle.sums + run), sum = to_floats(dots);
                   const auto [scale, offset] = reader.stored_vectors(index);
                   return scaled_sum(Order::kCentre == 0 ? sum : sum - Order::kCentre * input_sums,
                                     scale, offset, input_sums);
                 });
        total = add_scaled(job, cycle.runs, sums);
      } else {
        groups.start(first, kWidth);
        sum_runs(job, cycle, first, sums,
                 [&](I dots, int64_t, int64_t) TORCHQ_INLINE_LAMBDA { return F(dots); });
        total = Order::is_plain(weights)
                    ? add_exact<Order::kMayBePlain>(job, cycle.runs, sums, groups)
                    : add_exact<false>(job, cycle.runs, sums, groups);
      }
      write_outputs(job, &total, 1, 0, 1, first, kWidth);
    }
    if (task < end_task) FewRows<Fields>::multiply(job, task, end_task, scratch);
  }

  // Writes finish(dot products, the first's index among the matrix's runs, and in the input).
  template <class Finish>
  static TORCHQ_INLINE void sum_runs(const LinearJob& job, const Cycle cycle, int64_t first_row,
                                     F* sums, Finish finish) {
    constexpr int kAhead = 5120;
    const Fields fields(job.weights.parameters.qtype);
    const int64_t first = first_row * cycle.runs, turn = kWidth % cycle.runs;
    const uint8_t* codes = job.weights.codes + first * kRunBytes;
    for (int64_t step = 0, run = 0; step < cycle.runs; ++step) {
      I dots[kLanesInRun] = {}, spread[kLanesInRun];
      if constexpr (Fields::kSpreads) Fields::template spread<1>(codes, spread);
      unrolled<kLanesInRun>([&](int v) TORCHQ_INLINE_LAMBDA {
        if (v * Fields::kStoredBytes % 64 < Fields::kStoredBytes) prefetch_in_order(codes + kAhead);
        Field split[Fields::kFields];
        fields.split(Fields::kSpreads ? spread[v] : Fields::load(codes), split);
        codes += Fields::kStoredBytes;
        unrolled<Fields::kFields>([&](int f) TORCHQ_INLINE_LAMBDA {
          const int32_t* partners = cycle.lanes + f * cycle.stride + run * kLanesInRun + v * kWidth;
          dots[v] = add_products(dots[v], split[f], load_vector<Field>(partners));
        });
        if (Fields::kOverflows) dots[v] = finished<Field>(dots[v]);
      });
      const I joined = Fields::kOverflows ? sum_neighbours<kLanesInRun>(dots)
                                          : finished<Field>(join_runs<Field, kLanesInRun>(dots));
      sums[step] = finish(joined, first + step * kWidth, run);
      run += turn - (run + turn >= cycle.runs ? cycle.runs : 0);
    }
  }

  // Calls visit(run, vector) with the value of each output for each run.
  template <class Visit>
  static TORCHQ_INLINE void for_each_run(const F* sums, int64_t runs, Visit visit) {
    for (int64_t run = 0; run < runs; run += 4) {
      F columns[4];
      load_transposed(reinterpret_cast<const float*>(sums) + run, runs * sizeof(float), columns);
      unrolled<4>([&](int c) TORCHQ_INLINE_LAMBDA {
        if (run + c < runs) visit(static_cast<uint64_t>(run + c), columns[c]);
      });
    }
  }

  static TORCHQ_INLINE F add_scaled(const LinearJob& job, int64_t runs, const F* sums) {
    const Chunk* const input = reinterpret_cast<Chunk*>(job.arranged);
    F total{};
    for_each_run(sums, runs, [&](uint64_t run, F sum) TORCHQ_INLINE_LAMBDA {
      total = multiply_add(sum, splat(input[run / kRunsInChunk].scales[run % kRunsInChunk]), total);
    });
    return total;
  }

  template <bool plain>
  static TORCHQ_NOINLINE F add_exact(const LinearJob& job, int64_t runs, const F* sums,
                                     GroupRing& groups) {
    const int size = Order::segment_size(job);
    const uint64_t runs_in_segment = size / kCodesInRun;
    const int shift = __builtin_ctz(runs_in_segment);
    int64_t group = 0, left_in_group = job.weights.block_columns;
    F total{};
    I sum{};
    groups.read_up_to(1);
    for_each_run(sums, runs, [&](uint64_t run, F dots) TORCHQ_INLINE_LAMBDA {
      sum += I(dots);
      if (((run + 1) & (runs_in_segment - 1)) != 0 && run + 1 != static_cast<uint64_t>(runs))
        return;
      const Chunk& input = reinterpret_cast<Chunk*>(job.arranged)[run / kRunsInChunk];
      const int segment = run % kRunsInChunk >> shift;
      if (plain && kFullBytes && !kSignedBytes) sum += input.starts[segment];
      if (Order::kCentre != 0) sum -= Order::kCentre * static_cast<int32_t>(input.sums[segment]);
      if (!plain) groups.read_up_to(group + 1);
      total = add_segment<I, plain>(total, sum, groups.scale(group), groups.offset(group), input,
                                    segment);
      sum = I{};
      if (!plain && (left_in_group -= size) <= 0)
        ++group, left_in_group = job.weights.block_columns;
    });
    return plain ? total * groups.scale(0) : total;
  }
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
