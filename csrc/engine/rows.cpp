#include "engine/rows.h"

#include "engine/require.h"
#include "kernels/cpu/layers.h"

namespace torchq::cpu {
namespace {

constexpr int kMostRegisters = 512;
// The floats of one register in a tile, of which several must fit in the first cache.
constexpr int64_t kTileFloats = 2048;

// The floats of a group that an op touches in its result and in each operand.
std::array<int64_t, 4> extents_of(const Instruction& each) {
  const int64_t count = each.count, limit = each.limit;
  switch (each.op) {
    case RowOp::Sum:
    case RowOp::SumSquares:
    case RowOp::Greatest:
      return {1, count};
    case RowOp::TopK:
      return {limit, count};
    case RowOp::Gather:
      return {count, limit, count};
    case RowOp::Scatter:
      return {limit, count, count};
    case RowOp::LookUp:
      return {count, 1};
    default:
      return {count, count, each.op >= RowOp::Add ? count : 0,
              each.op >= RowOp::MulAdd ? count : 0};
  }
}

// Calls visit(place, floats of a group) for the result and each operand.
template <class Visit>
void for_each_place(const Instruction& each, Visit visit) {
  const auto extents = extents_of(each);
  const Place* places[] = {&each.result, &each.a, &each.b, &each.c};
  for (int i = 0; i < 4 && extents[i] != 0; ++i) visit(*places[i], extents[i]);
}

}  // namespace

RowChain::RowChain(std::vector<Register> registers, std::vector<Instruction> instructions,
                   int result)
    : registers_(std::move(registers)),
      instructions_(std::move(instructions)),
      result_(result),
      places_(registers_.size(), -1) {
  const int count = registers_.size();
  require(count <= kMostRegisters && result < count, "a chain of ops has too many values");
  std::vector<size_t> last_uses(count);
  for (size_t i = 0; i < instructions_.size(); ++i) {
    const Instruction& each = instructions_[i];
    require(each.groups > 0 && each.count > 0 && each.limit > 0 && !each.result.repeats &&
                (each.op != RowOp::TopK || each.limit <= each.count),
            "an op is malformed");
    for_each_place(each, [&](const Place& place, int64_t extent) {
      require(place.offset >= 0 && place.group_stride >= 0 &&
                  place.offset + int64_t{each.groups - 1} * place.group_stride +
                          (place.repeats ? 1 : extent) <=
                      registers_.at(place.index).width,
              "an op reaches beyond its operand");
      last_uses[place.index] = i;
    });
    work_ += int64_t{each.groups} * each.count;
  }
  int64_t widest = 1;
  for (const Register& each : registers_)
    widest = greater(widest, each.kind == Register::Kind::Constant ? 1 : each.width);
  tile_ = std::clamp<int64_t>(kTileFloats / widest, 1, 64);

  // Any input or output may need a place. Temporaries share theirs.
  const auto take = [&](int index) {
    places_[index] = scratch_floats_;
    scratch_floats_ += round_up(tile_ * registers_[index].width, 16);
  };
  const auto is_shared = [&](int index) {
    return registers_[index].kind == Register::Kind::Temporary && index != result_;
  };
  for (int index = 0; index < count; ++index) {
    if (!is_shared(index) && registers_[index].kind != Register::Kind::Constant) take(index);
  }
  std::vector<int> held;
  for (size_t i = 0; i < instructions_.size(); ++i) {
    const int index = instructions_[i].result.index;
    if (places_[index] >= 0) continue;
    const auto spent = std::ranges::find_if(held, [&](int other) {
      return last_uses[other] < i && registers_[other].width == registers_[index].width;
    });
    if (spent == held.end()) {
      take(held.emplace_back(index));
    } else {
      places_[index] = places_[std::exchange(*spent, index)];
    }
  }
}

RowSource RowChain::bind(std::vector<Binding> bindings) const {
  const auto rows = [this, bindings = std::move(bindings)](int64_t first, int64_t count,
                                                           uint8_t* scratch, bool publishes) {
    float* const floats = reinterpret_cast<float*>(scratch);
    // A broadcast input has one stride only until it moves on, or starts again.
    for (int64_t done = 0, some; done < count; done += some) {
      some = count - done;
      for (const Binding& each : bindings) {
        const int64_t period = each.divisor > 1 ? each.divisor : each.modulus;
        if (some > 1 && period != INT64_MAX && each.modulus > 1)
          some = lesser(some, period - (first + done + each.first) % period);
      }
      run(bindings, first + done, some, done, floats, publishes);
    }
    return result_ < 0 ? nullptr : floats + places_[result_];
  };
  return {rows, tile_, scratch_floats_ * int64_t{sizeof(float)}, work_ / 2};
}

void RowChain::run(std::span<const Binding> bindings, int64_t first, int64_t rows, int64_t done,
                   float* scratch, bool publishes) const {
  struct {
    float* data;
    int64_t stride;
  } found[kMostRegisters];
  const Binding* binding = bindings.data();
  float* published_result = nullptr;
  for (int index = 0; index < std::ssize(registers_); ++index) {
    const Register& each = registers_[index];
    auto& [data, stride] = found[index];
    if (each.kind == Register::Kind::Constant) {
      data = const_cast<float*>(each.constant), stride = 0;
      continue;
    }
    data = scratch + places_[index] + done * each.width, stride = each.width;
    if (each.kind == Register::Kind::Temporary) continue;
    const Binding& bound = *binding++;
    if (bound.write) {
      bound.write(first, first + rows, data - first * each.width);
    } else if (each.kind == Register::Kind::Input || publishes) {
      int64_t row = first + bound.first;
      if (bound.modulus != INT64_MAX) row = row / bound.divisor % bound.modulus;
      (index == result_ ? published_result : data) = bound.data + (row - bound.skipped) * stride;
      if (bound.divisor > 1 || bound.modulus == 1) stride = 0;
    }
  }
  const auto operand = [&](const Place& place) {
    const auto& [data, stride] = found[place.index];
    return RowOperand{data + place.offset, stride, place.group_stride, place.repeats};
  };
  const auto run_row_op = layer_kernels().run_row_op;
  for (const Instruction& each : instructions_) {
    run_row_op({each.op, static_cast<int>(rows), each.groups, each.count, each.limit, each.number,
                each.table, operand(each.result), operand(each.a), operand(each.b),
                operand(each.c)});
  }
  if (!published_result) return;
  const int64_t width = result_width();
  std::copy_n(scratch + places_[result_] + done * width, rows * width, published_result);
}

void add_rows(Schedule& schedule, int64_t rows, RowSource source) {
  const int64_t work = rows * source.work_in_row, scratch_bytes = source.scratch_bytes;
  schedule.add(rows, work, scratch_bytes,
               [source = std::move(source)](int64_t begin, int64_t end, Worker& worker) {
                 source.for_each_tile(begin, end, worker.scratch, true, [](auto...) {});
               });
}

}  // namespace torchq::cpu
