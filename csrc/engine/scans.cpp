#include "engine/scans.h"

#include "kernels/cpu/layers.h"

namespace torchq::cpu {
namespace {

// Channels, columns or lines of a state in one task.
constexpr int64_t kScanPiece = 64;

TokenRows rows_in(const Heads& heads, const Segment& segment, int64_t head, int64_t offset = 0) {
  return {heads.data + segment.first_row * heads.token_stride + head * heads.head_stride + offset,
          heads.token_stride};
}

// Calls run(segment, head, first, count) for each piece of each head's `width`.
template <class Run>
void add_pieces(Schedule& schedule, std::span<const Segment> segments, int64_t heads, int64_t width,
                int64_t work_in_element, Run run) {
  const int64_t pieces = ceil_div(width, kScanPiece);
  int64_t tokens = 0;
  for (const Segment& segment : segments) tokens += segment.tokens;
  schedule.add(segments.size() * heads * pieces, tokens * heads * width * work_in_element, 0,
               [=](int64_t task, int64_t end, Worker&) {
                 for (; task < end; ++task) {
                   const int64_t first = task % pieces * kScanPiece;
                   run(segments[task / pieces / heads], task / pieces % heads, first,
                       lesser(width - first, kScanPiece));
                 }
               });
}

}  // namespace

void add_scan(Schedule& schedule, std::span<const Segment> segments, const ShortConvolution& c,
              float* output) {
  const Heads outputs{output, c.channels, 0};
  add_pieces(
      schedule, segments, 1, c.channels, 2 * c.taps,
      [=](const Segment& segment, int64_t, int64_t first, int64_t count) {
        const int64_t held = (segment.sequence * c.channels + first) * c.kept;
        layer_kernels().short_convolution({rows_in(c.input, segment, 0, first),
                                           rows_in(outputs, segment, 0, first),
                                           {const_cast<float*>(c.filters) + first, c.channels},
                                           c.state.data ? c.state + held : Array{},
                                           segment.tokens,
                                           count,
                                           c.taps,
                                           c.kept});
      });
}

void add_scan(Schedule& schedule, std::span<const Segment> segments, const DeltaRule& d,
              float* output) {
  const Heads outputs{output, d.heads * d.value_width, d.value_width};
  add_pieces(
      schedule, segments, d.heads, d.value_width, d.key_width,
      [=](const Segment& s, int64_t head, int64_t first, int64_t count) {
        const int64_t shared = head / (d.heads / d.key_heads);
        const int64_t held = (s.sequence * d.heads + head) * d.key_width * d.value_width;
        layer_kernels().delta_rule({rows_in(d.query, s, shared), rows_in(d.key, s, shared),
                                    rows_in(d.value, s, head, first), rows_in(d.decay, s, head),
                                    rows_in(d.rate, s, head), rows_in(outputs, s, head, first),
                                    d.state + held + first, s.tokens, d.key_width, count,
                                    d.value_width, d.has_one_decay});
      });
}

void add_scan(Schedule& schedule, std::span<const Segment> segments, const StateSpace& m,
              float* output) {
  const Heads outputs{output, m.heads * m.width, m.width};
  add_pieces(
      schedule, segments, m.heads, m.width, m.size,
      [=](const Segment& s, int64_t head, int64_t first, int64_t count) {
        const int64_t group = head / (m.heads / m.groups);
        const int64_t held = ((s.sequence * m.heads + head) * m.width + first) * m.size;
        layer_kernels().state_space({rows_in(m.input, s, head, first), rows_in(m.step, s, head),
                                     rows_in(m.writing, s, group), rows_in(m.reading, s, group),
                                     rows_in(outputs, s, head, first),
                                     m.rates + head * (m.has_one_rate ? 1 : m.size), m.state + held,
                                     s.tokens, count, m.size, m.has_one_rate});
      });
}

}  // namespace torchq::cpu
