// The engine's checks of what it is given, since its kernels trust every size.
#pragma once

#include <sstream>
#include <stdexcept>

namespace torchq::cpu {

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) [[likely]]
    return;
  std::ostringstream text;
  ((text << "torchq: ") << ... << message);
  throw std::runtime_error(text.str());
}

}  // namespace torchq::cpu
