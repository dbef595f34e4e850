// The decoder of FP8 levels on AMX. decoders.h says what a decoder is.
#pragma once

#include "kernels/matmul/decoders/amx.h"
#include "kernels/matmul/float8.h"

namespace STOKER_MODULE {

// A strip's first tile widens the levels to bfloat16, one span ahead of its products, as
// `AmxDecoder` restores squeezed weights. Each group is summed on its own, and must be whole spans.
struct AmxFloat8Decoder : AmxDecoder {
  using AmxDecoder::AmxDecoder;

  void multiply(float* out, const Operand* operands, int tile, const Strip& strip) {
    const int height = tiling.height(tile);
    alignas(64) float chains[kMaxPanels * kAmxRows * kSide];
    if (!is_staged) {
      widen(strip, 0);
    }
    for (int span = 0, group = 0; span < spans; ++group) {
      const AmxSums sums(height, strip.panels);
      const int end = std::min(spans, span + layout.group / kSpan);
      for (; span < end; ++span, operands += height * kSpan) {
        prefetch(strip, tile, span + header_spans);
        if (!is_staged && span + 1 < spans) {
          widen(strip, span + 1);
        }
        sums.add(operands, staged(span), kAmxBytes);
      }
      sums.store_to(chains);
      amx_fence(chains);
      add_group(out, chains, height, layout, strip, group);
    }
    is_staged = true;
  }

  STOKER_INLINE void widen(const Strip& strip, int span) const {
    for (int panel = 0; panel < strip.panels; ++panel) {
      auto* to = reinterpret_cast<uint16_t*>(staged(span) + panel * kAmxBytes);
      const uint8_t* from =
          strip.data + panel * strip.stride + layout.header_bytes + span * span_bytes;
      for (int at = 0; at < kSpan * kSide; at += kLineInputs * kSide) {
        store_line<Bfloat16>(to + at, from + at, {});
      }
    }
  }

  const Float8Panels layout{matrix};
  // A single tile's prefetches count from the panel's start, and so must first pass its header.
  const int header_spans = tiling.tiles == 1 ? layout.header_bytes / int(span_bytes) : 0;
};

}  // namespace STOKER_MODULE
