// A decoder adapts one weight layout to the loop in band.h. layouts/matrix.h defines band, strip,
// panel and tile. A decoder is made for one band of rows, and has these members:
//
//   Operand, row_size, put   convert a row of activations to the form that this layout multiplies
//   tiling, width            say how the band is cut into tiles, and how many panels make a strip
//   open                     prepares a strip, once for all the tiles
//   multiply                 computes sums[panel][height][16] of one tile and the open strip
//   multiply_runs            replaces those two for EXL3, and also runs the epilogue
#pragma once

#include "kernels/matmul/decoders/expanding.h"
#include "kernels/matmul/decoders/float8.h"
#include "kernels/matmul/decoders/integer.h"
#include "kernels/matmul/decoders/plain.h"
#include "kernels/matmul/decoders/squeezed.h"
#include "kernels/matmul/decoders/trellis.h"

#if defined(__AMX_TILE__)
#include "kernels/matmul/decoders/amx.h"
#include "kernels/matmul/decoders/amx_float8.h"
#endif

namespace STOKER_MODULE {

// Gives the decoder of an unquantised matrix, whose format would have `Usual` without AMX.
#if defined(__AMX_TILE__)
template <class Format, class Usual>
using DecoderOf = std::conditional_t<std::is_same_v<Format, Bfloat16>, AmxDecoder, Usual>;
using RoundingFloat8Decoder = AmxFloat8Decoder;
#else
template <class Format, class Usual>
using DecoderOf = Usual;
using RoundingFloat8Decoder = Float8Decoder<Bfloat16>;
#endif

// Calls `work` with the type of decoder that the matrix needs.
template <class Work>
auto with_decoder(const Matrix& matrix, Work work) {
  using std::type_identity;
  if (matrix.squeeze) {
    return work(type_identity<DecoderOf<Bfloat16, SqueezedDecoder>>{});
  }
  if (is_plain(matrix.dtype)) {
    return with_format(matrix.dtype, [&]<class Format>(Format) {
      return work(type_identity<DecoderOf<Format, PlainDecoder<Format>>>{});
    });
  }
  const Scaling& scaling = matrix.scaling;
  if (matrix.dtype == Dtype::kTrellis) {
    return scaling.integer ? work(type_identity<FastTrellisDecoder>{})
                           : work(type_identity<FloatTrellisDecoder>{});
  }
  if (matrix.dtype == Dtype::kFloat8) {
    if (scaling.super_group) {
      return work(type_identity<ExpandingDecoder>{});
    }
    if constexpr (kScalesSums<Bfloat16>) {
      if (scaling.integer && scaling.group % kSpan == 0) {
        return work(type_identity<RoundingFloat8Decoder>{});
      }
    }
    return work(type_identity<Float8Decoder<Float32>>{});
  }
  if constexpr (kHasIntegerDot) {
    if (scaling.integer && scaling.group % (kSpan / 2) == 0) {
      return with_level_format(matrix.dtype, [&]<class Format>(Format) {
        return work(type_identity<IntegerDecoder<Format::kSlotBits>>{});
      });
    }
  }
  return work(type_identity<ExpandingDecoder>{});
}

}  // namespace STOKER_MODULE
