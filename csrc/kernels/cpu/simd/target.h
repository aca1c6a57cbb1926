// Compiles the rest of a file for an instruction set that the build's flags don't enable. System
// headers come here, before the target changes, so that their inline functions run on any CPU.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#else
// GCC 12 warns about the placeholder operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#define TORCHQ_PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define TORCHQ_BEGIN_TARGET(features) \
  TORCHQ_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TORCHQ_END_TARGET TORCHQ_PRAGMA(clang attribute pop)
#else
// GCC instantiates templates at the end of the file, so the target stays in force.
#define TORCHQ_BEGIN_TARGET(features) TORCHQ_PRAGMA(GCC target(features))
#define TORCHQ_END_TARGET
#endif
