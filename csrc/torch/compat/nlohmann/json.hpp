// ATen/functorch/Interpreter.h includes this library, which torch does not ship, for two inline
// functions that torchq never calls. These declarations let them parse.
#pragma once

#include <string>

namespace nlohmann {

struct json {
  template <class... Args>
  explicit json(const Args&...);

  static json parse(const std::string&);
  std::string dump() const;

  template <class T>
  T get() const;
};

}  // namespace nlohmann
