// Turns a panel's header into the floats that the integer kernels apply to their sums. This is
// apart from the kernels, so that they need not know the many forms of a header. spans.h defines
// run.
#pragma once

#include "kernels/layouts/scaled.h"

namespace STOKER_MODULE {

// The floats that turn a run's integer sums into products, for the outputs of one panel.
struct Factors {
  PerOutput scales;
  PerOutput corrections;  // These multiply the run's offset, for a zero point or a minimum.
};

// Calls `work` with `dtype` as its template argument.
template <class Work>
STOKER_INLINE void with_scale_dtype(ScaleDtype dtype, const Work& work) {
  switch (dtype) {
    case ScaleDtype::kFloat32:
      return work.template operator()<ScaleDtype::kFloat32>();
    case ScaleDtype::kBfloat16:
      return work.template operator()<ScaleDtype::kBfloat16>();
    case ScaleDtype::kFloat16:
      return work.template operator()<ScaleDtype::kFloat16>();
    case ScaleDtype::kInt8:
      return work.template operator()<ScaleDtype::kInt8>();
    case ScaleDtype::kE4m3:
      return work.template operator()<ScaleDtype::kE4m3>();
    case ScaleDtype::kE8m0:
      return work.template operator()<ScaleDtype::kE8m0>();
  }
}

// Does what `read_factors` does, within one super-group, for scales of one type.
template <ScaleDtype Type>
STOKER_INLINE void read_factors_under(Factors* __restrict out,
                                      const HeaderReader& __restrict reader, const uint8_t* panel,
                                      int first, int length, int count) {
  const Scaling& scaling = reader.scaling;
  const Header& header = reader.header;
  const GroupIndex start = reader.index_of(first);
  auto read_supers = [&](int section) STOKER_INLINE_LAMBDA {
    return read_numbers(panel + section, scaling.super_dtype, start.super_group);
  };
  PerOutput super_scales;
  std::fill_n(super_scales.vecs, kSideVecs, splat(1));
  PerOutput super_minimums = super_scales;
  if (scaling.super_group) {
    super_scales = read_supers(header.super_scales);
    if (scaling.has_minimums) {
      super_minimums = read_supers(header.super_minimums);
    }
  }
  const float per_middle = 1.f / middle_level(reader.bits);
  // `correct` takes a group, a register's index and its scales, and stores that correction.
  auto read = [&](auto correct) STOKER_INLINE_LAMBDA {
    size_t group = start.group;
    int left = (start.group + 1) * scaling.group - first;  // the group's inputs
    for (const Factors* end = out + count; out != end; ++out) {
      const PerOutput scales = read_numbers(panel, Type, group);
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        correct(group, vec, out->scales.vecs[vec] = scales[vec] * super_scales[vec]);
      }
      if ((left -= length) == 0) {
        ++group;
        left = scaling.group;
      }
    }
  };
  if (scaling.has_minimums) {
    read([&](size_t group, int vec, Vec scale) STOKER_INLINE_LAMBDA {
      const Vec minimum =
          read_numbers(panel + header.minimums, Type, group)[vec] * super_minimums[vec];
      out->corrections.vecs[vec] = fma(minimum, splat(-per_middle), -scale);
    });
  } else if (scaling.has_zeros) {
    read([&](size_t group, int vec, Vec scale) STOKER_INLINE_LAMBDA {
      out->corrections.vecs[vec] =
          (reader.zeros(panel, {int(group)}, vec) * per_middle - 1) * scale;
    });
  } else {
    read([](size_t, int, Vec) {});
  }
}

// Reads the factors of `count` runs of `length` inputs from a panel's header, from input `first`
// on.
__attribute__((noinline)) inline void read_factors(Factors* out, const HeaderReader& reader,
                                                   const uint8_t* panel, int first, int length,
                                                   int count) {
  const unsigned super_group = reader.scaling.super_group;
  with_scale_dtype(reader.scaling.dtype, [&]<ScaleDtype Type>() STOKER_INLINE_LAMBDA {
    for (int runs; count; count -= runs, out += runs, first += runs * length) {
      runs =
          super_group ? std::min<int>(count, (super_group - first % super_group) / length) : count;
      read_factors_under<Type>(out, reader, panel, first, length, runs);
    }
  });
}

}  // namespace STOKER_MODULE
