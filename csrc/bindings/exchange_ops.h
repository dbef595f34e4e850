// The collectives among one machine's ranks.
#pragma once

#include "bindings/define.h"
#include "kernels/exchange.h"

namespace STOKER_MODULE::ops {

Launch exchange(std::shared_ptr<Mailboxes> mail, Out out, In x, bool scatter, bool summed) {
  require(width(out) * (scatter ? mail->size : 1) == width(x) * (summed ? 1 : mail->size));
  require(width(x) <= Mailboxes::kBufferFloats, "a row is too wide to exchange");
  return {min_rows(out, x), [=](Pool& pool, int rows) {
            exchange(pool, rows, *mail, view(out), view(x), scatter, summed);
          }};
}

void bind_exchange_ops(nb::module_& module) {
  nb::class_<Mailboxes>(module, "Mailboxes")
      .def_static("bytes", Mailboxes::bytes)
      .def(
          "__init__",
          [](Mailboxes* self, List<uint8_t> memory, int rank, int size, List<uint8_t> asleep) {
            require(rank >= 0 && rank < size && memory.size() == Mailboxes::bytes(size));
            new (self) Mailboxes(memory.data(), rank, size, asleep.data());
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>());
  define(module, "exchange", exchange);
}

}  // namespace STOKER_MODULE::ops
