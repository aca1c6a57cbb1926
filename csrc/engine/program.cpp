#include "engine/program.h"

#include "engine/pass.h"
#include "engine/require.h"

namespace torchq::cpu {

Program::Program(std::vector<int64_t> channels, std::vector<Step> all, std::vector<int> outputs,
                 std::optional<std::vector<int>> gates)
    : channels_(std::move(channels)),
      steps_(std::move(all)),
      outputs_(std::move(outputs)),
      gates_(std::move(gates)),
      last_uses_(channels_.size()),
      needs_range_(channels_.size()) {
  require(!steps_.empty(), "a program has no steps");
  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    step.for_each_input([&](int number) { last_uses_.at(number) = index; });
    if (const auto* round = std::get_if<steps::Round>(&step.kind); round && !round->calibrated)
      needs_range_[step.inputs.at(0).value] = true;
    if (!step.source.chain) continue;
    size_t inputs = 0, written = 0;
    for (const Register& each : step.source.chain->registers()) {
      const int number = each.kind == Register::Kind::Input ? step.source.inputs.at(inputs++).value
                         : each.kind == Register::Kind::Output ? step.source.outputs.at(written++)
                                                               : -1;
      require(number < 0 || channels_.at(number) == each.width, "a register doesn't fit its value");
    }
  }
  for (const int output : outputs_) last_uses_.at(output) = steps_.size();
}

void Program::run(const Run& run) const {
  const Passes passes(steps_, run);
  const auto padding = gates_ ? Padding::find(steps_, *gates_, run) : std::nullopt;
  std::vector<float*> outputs(outputs_.size());
  Schedule schedule;
  for (int64_t index = 0; index < passes.count; ++index) {
    if (index != 0) run.poll();
    Pass(*this, run, schedule, outputs, passes, padding, index).run();
    schedule.release_all();
  }
}

}  // namespace torchq::cpu
