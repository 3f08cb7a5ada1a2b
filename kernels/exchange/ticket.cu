// Opens or closes a ticket where no other kernel stands beside the exchange.
#include "exchange/ticket.cuh"

struct Arguments {
  Ticket ticket;
  const double* sums;  // Backward's totals, if their marks are to be compared.
  Alarm alarm;
  unsigned direction;
  unsigned channels;
};

extern "C" __global__ void syncnorm_ticket(const Arguments a) {
  a.ticket.write(a.direction, a.channels);
  if (a.sums && !a.ticket.agrees_in_backward(a.sums[2 * int64(a.channels)])) a.alarm.raise(a.ticket.identity);
}
