// Opens or closes a ticket where no other kernel stands beside the exchange.
#include "exchange/ticket.cuh"

struct Arguments {
  Ticket ticket;
  unsigned direction;
  unsigned channels;
};

extern "C" __global__ void syncnorm_ticket(const Arguments a) { a.ticket.write(a.direction, a.channels); }
