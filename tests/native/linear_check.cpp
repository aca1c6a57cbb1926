// Runs the linear and embedding kernels of each instruction set that this processor has.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <memory>

#include "check.h"
#include "core/half.h"
#include "core/rotated.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/matmul.h"
#include "kernels/registry.h"

using namespace torchq;
using namespace torchq::cpu;

std::mt19937 random_bits;

using Choices = std::initializer_list<int>;

int pick(Choices choices) { return choices.begin()[random_bits() % choices.size()]; }

// Filled with NaN, to show up a kernel that uses what it hasn't written.
auto buffer(int64_t bytes) {
  void* memory = nullptr;
  CHECK(posix_memalign(&memory, 64, bytes) == 0);
  return std::unique_ptr<uint8_t, void (*)(void*)>(
      static_cast<uint8_t*>(memset(memory, 0xff, bytes)), free);
}

// Zeros that end where an unreadable page begins, so that reading past them crashes.
class GuardedBytes {
 public:
  explicit GuardedBytes(int64_t size) {
    const int64_t page = sysconf(_SC_PAGESIZE), readable = round_up(size, page);
    mapped_ = readable + page;
    pages_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages_ != MAP_FAILED);
    data_ = static_cast<uint8_t*>(pages_) + readable - size;
    CHECK(mprotect(data_ + size, page, PROT_NONE) == 0);
  }
  GuardedBytes(const GuardedBytes&) = delete;
  ~GuardedBytes() { munmap(pages_, mapped_); }

  uint8_t* data() const { return data_; }

 private:
  void* pages_;
  int64_t mapped_;
  uint8_t* data_;
};

// Scales are powers of two and other numbers are small integers, so that most sums are exact.
struct Layer {
  Layer(const QType& qtype, bool extreme, Choices lengths, Choices blocks)
      : qtype(qtype),
        rows(pick({1, 5, 16, 49, 70})),
        columns(pick(lengths)),
        block(lesser(pick(blocks), columns)),
        groups(ceil_div(columns, block)),
        shift(qtype.is_integer() ? pick({0, 0, 1, 2}) : 0),
        codes(rows * packed_bytes(columns, qtype.bits)),
        half_scales(2 * rows * groups),
        half_offsets(2 * rows * groups) {
    for (int i = 0; i < rows * groups; ++i) {
      scales.push_back(to_float16<uint32_t>(1.0f / pick({1, 2})));
      shifts.push_back(qtype.qmin() + static_cast<int>(random_bits() % 4));
    }
    for (int i = 0; i < rows * columns; ++i) {
      const int row = i / columns, bit = i % columns * qtype.bits;
      int code = qtype.qmin() + static_cast<int>(random_bits() % (1 << qtype.bits));
      if (extreme && qtype.is_integer()) code = row % 2 ? qtype.qmin() : qtype.qmax();
      if (!std::isfinite(level(code))) code = 0;
      uint8_t* bytes = codes.data() + row * packed_bytes(columns, qtype.bits) + bit / 8;
      const unsigned shifted = (code & low_bits(qtype.bits)) << bit % 8;
      bytes[0] |= shifted;
      if (shifted > 0xff) bytes[1] |= shifted >> 8;
      const int group = row * groups + i % columns / block;
      const float scale = from_float16<float>(uint32_t{scales[group]});
      values.push_back((level(code) - (shift == 1) * shifts[group]) * scale +
                       (shift == 2) * shifts[group]);
    }
  }

  float level(int code) const {
    if (qtype.is_integer()) return code;
    return qtype.bits == 8 ? qtype.minifloat.value<float>(code)
                           : kLevelTables.at[qtype.table].level[code];
  }

  WeightMatrix matrix() {
    // Kernels read these where they lie, a whole vector at a time.
    memcpy(half_scales.data(), scales.data(), 2 * scales.size());
    for (size_t i = 0; i < shifts.size(); ++i)
      reinterpret_cast<uint16_t*>(half_offsets.data())[i] = to_float16<uint32_t>(shifts[i]);
    Parameters parameters{qtype, false, Parameter::per_block({half_scales.data(), Dtype::F16})};
    if (shift == 1) parameters.zero_point = Parameter::per_block({shifts.data()});
    if (shift == 2) parameters.offset = Parameter::per_block({shifts.data()});
    if (shift == 2 && rows != 70) parameters.offset.array = {half_offsets.data(), Dtype::F16};
    return {codes.data(), rows, columns, 1, block, parameters};
  }

  const QType& qtype;
  const int rows, columns, block, groups;
  const int shift;  // 1 for zero points, 2 for offsets
  GuardedBytes codes, half_scales, half_offsets;
  std::vector<uint16_t> scales;
  std::vector<float> shifts, values;
};

void check_linear(Layer& layer, bool integer, bool extreme) {
  const int rows = pick({1, 2, 3, 4, 7, 15, 35}), columns = layer.columns;
  const int block = lesser(pick({32, 64, 96, 9999}), columns), blocks = ceil_div(columns, block);
  std::vector<int8_t> codes(rows * columns);
  std::vector<float> x(codes.size()), scales(rows * blocks), bias(layer.rows), y(rows * layer.rows);
  for (float& scale : scales) scale = pick({1, 2});
  for (float& value : bias) value = pick({-3, 0, 7});
  for (int i = 0; i < rows * columns; ++i) {
    codes[i] = extreme ? (i / columns % 2 ? 127 : -128) : static_cast<int8_t>(random_bits());
    x[i] = codes[i] * scales[i / columns * blocks + i % columns / block];
  }
  LinearArgs args{layer.matrix(), rows, {x.data()}, {bias.data()}, {y.data()}};
  if (integer) {
    args.input = {codes.data(), Dtype::I8};
    args.input_scales = scales.data();
    args.input_block = block;
  }
  CHECK(has_linear_kernel(args));
  const LinearPlan plan = product_kernels().plan_linear(args);
  const auto arranged = buffer(plan.arranged_bytes), scratch = buffer(plan.scratch_bytes);
  const LinearJob job{args, arranged.get()};
  plan.arrange(job, 0, rows);
  plan.multiply(job, 0, plan.tasks, scratch.get());

  for (int i = 0; i < rows * layer.rows; ++i) {
    double sum = bias[i % layer.rows], magnitude = 0;
    for (int c = 0; c < columns; ++c) {
      const double term =
          double{x[i / layer.rows * columns + c]} * layer.values[i % layer.rows * columns + c];
      sum += term, magnitude += std::abs(term);
    }
    const bool exact = layer.qtype.is_integer() && magnitude < 1 << 21;
    CHECK(std::abs(y[i] - sum) <= (exact ? 0 : 2e-6 * (magnitude + 7)));
  }
}

void check_look_up(Layer& layer) {
  const int64_t rows[] = {layer.rows - 1, 0};
  std::vector<float> found(2 * layer.columns);
  kernels().look_up({layer.matrix(), rows, {found.data()}}, 0, 2);
  for (int i = 0; i < 2 * layer.columns; ++i) {
    CHECK(found[i] == layer.values[rows[i / layer.columns] * layer.columns + i % layer.columns]);
  }
}

void check_whole_runs(const QType& qtype) {
  for (int i = 0; i < 16; ++i) {
    Layer layer(qtype, i % 4 == 0, {3, 32, 100, 256, 520, 1024}, {32, 32, 64, 96, 128, 9999});
    check_linear(layer, false, i % 4 == 0);
    if (qtype.is_integer()) check_linear(layer, true, i % 4 == 0);
    check_look_up(layer);
  }
}

// Extreme codes are there to overflow the sums of an integer input.
void check_short_runs_and_tails(const QType& qtype) {
  for (int i = 0; i < 32; ++i) {
    const bool extreme = i % 4 == 0;
    Layer layer(qtype, extreme, {3, 16, 100, 255, 256, 520, 2064}, {16, 16, 32, 48, 128, 9999});
    if (!extreme) check_linear(layer, false, false);
    check_linear(layer, true, extreme);
    check_look_up(layer);
  }
}

// Compares with the formula of core/rotated.h. The rows have been rotated already.
void check_rotated(const QType& qtype, bool extreme) {
  const Trellis& trellis = trellis_of(qtype.bits);
  const int outputs = pick({1, 5, 16, 49}), rows = pick({1, 1, 2, 3, 7, 15});
  const int columns = pick({3, 32, 100, 255, 256, 520, 2064});
  const int length = ceil_div(columns, trellis.chains()), planes = trellis.high_planes();
  const int row_bytes = length * (1 + planes);
  const GuardedBytes packed(outputs * row_bytes);
  for (int i = 0; i < outputs * row_bytes; ++i) packed.data()[i] = extreme ? 0xff : random_bits();
  const auto code_at = [&](int output, int chain, int place) -> int {
    if (place < 0) return 0;
    const uint8_t* const first = packed.data() + output * row_bytes + place;
    const int low = trellis.low_bits(), high = trellis.high_bits();
    const int code = *first >> chain * low & low_bits(low);
    if (high == 0) return code;
    return code | (first[(1 + chain % planes) * length] >> chain / planes * high & low_bits(high))
                      << low;
  };
  std::vector<int8_t> x(rows * columns);
  for (int8_t& code : x) code = extreme ? -128 : static_cast<int8_t>(random_bits());
  std::vector<float> ones(rows, 1), y(rows * outputs), decoded(columns), rotated(columns);
  const WeightMatrix matrix{
      packed.data(), outputs, columns, 1, columns, {qtype, false, Parameter::number(1)}};
  const LinearArgs args{matrix, rows, {x.data(), Dtype::I8}, {}, {y.data()}, ones.data(), columns};
  const LinearPlan plan = product_kernels().plan_linear(args);
  const auto arranged = buffer(plan.arranged_bytes), scratch = buffer(plan.scratch_bytes);
  const LinearJob job{args, arranged.get()};
  plan.arrange(job, 0, rows);
  plan.multiply(job, 0, plan.tasks, scratch.get());

  for (int output = 0; output < outputs; ++output) {
    product_kernels().decode_rotated(matrix, output, decoded.data());
    product_kernels().rotate(decoded.data(), columns, Parameter::number(1), rotated.data());
    std::vector<int> sums(rows);
    for (int c = 0; c < columns; ++c) {
      const auto u = [&](int back) { return code_at(output, c / length, c % length - back) & 1; };
      const int code = code_at(output, c / length, c % length);
      const int level = trellis.level_at(code ^ u(1) ^ u(4)) * (u(2) ? -1 : 1);
      CHECK(std::abs(rotated[c] - level) < 0.01f);
      for (int r = 0; r < rows; ++r) sums[r] += level * x[r * columns + c];
    }
    for (int r = 0; r < rows; ++r) CHECK(y[r * outputs + output] == static_cast<float>(sums[r]));
  }
}

int main() {
  for (const std::string& isa : supported_isas()) {
    use_isa(isa);
    for (const QType& qtype : kQTypes) {
      if (8 % qtype.bits == 0 && !qtype.is_block_format()) check_whole_runs(qtype);
    }
  }
  for (const std::string& isa : supported_isas()) {
    use_isa(isa);
    for (const QType& qtype : kQTypes) {
      if (qtype.is_integer() && qtype.bits <= 8 && qtype.bits != 7)
        check_short_runs_and_tails(qtype);
    }
    for (const QType& qtype : kRotatedTypes) {
      for (int i = 0; i < 16; ++i) check_rotated(qtype, i % 4 == 0);
    }
    puts(isa.c_str());
  }
}
