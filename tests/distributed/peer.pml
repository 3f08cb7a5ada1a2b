/* A model of kernels/exchange/peer.cu, for the model checker spin. See test_peer_protocol.py.
 *
 * An exchange has a header line and, if it is wide, a line of values. A thread for each line sends
 * to the other ranks and then polls; the threads of a rank run in any order. A line stands for one
 * 8-byte word, as each word carries its own epoch. The ranks go on for ever, so epochs wrap.
 */
#define RANKS 3
#define LAST_EPOCH 4
#define ROUNDS 8 /* What a line holds is its round, counted over two wraps. */
#ifndef BUFFERS
#define BUFFERS 2
#endif
#ifndef WIPES
#define WIPES 1
#endif
#define AT(to, from, line) ((((to) * BUFFERS + epoch % BUFFERS) * RANKS + (from)) * 2 + (line))
#define OTHER(n) ((_pid + 1 + (n)) % RANKS)

byte tags[RANKS * BUFFERS * RANKS * 2];
byte held[RANKS * BUFFERS * RANKS * 2];
byte widths[4]; /* By round. The first rank to get there chooses. */

/* A thread sends twice, and then receives twice. */
inline step(line) {
  if
  :: d_step { done[line] < 2 ->
       tags[AT(OTHER(done[line]), _pid, line)] = epoch;
       held[AT(OTHER(done[line]), _pid, line)] = round;
       done[line]++ }
  :: d_step { done[line] >= 2 && done[line] < 4 && tags[AT(_pid, OTHER(done[line] - 2), line)] == epoch ->
       assert(held[AT(_pid, OTHER(done[line] - 2), line)] == round);
       done[line]++ }
  fi
}

active [RANKS] proctype rank() {
  byte round, epoch, i, done[2];
  do
  :: atomic {
       epoch = round % LAST_EPOCH + 1;
       if
       :: widths[round % 4] == 0 -> widths[round % 4] = 1
       :: widths[round % 4] == 0 -> widths[round % 4] = 2
       :: else
       fi;
       widths[(round + 2) % 4] = 0;
       done[0] = 0;
       done[1] = (widths[round % 4] == 2 -> 0 : 4)
     };
     do
     :: step(0)
     :: step(1)
     :: done[0] == 4 && done[1] == 4 -> break
     od;
     atomic {
       i = 0;
       do
       :: WIPES && epoch >= LAST_EPOCH - 1 && i < 2 * RANKS ->
            tags[AT(_pid, i / 2, i % 2)] = 0; held[AT(_pid, i / 2, i % 2)] = 0; i++
       :: else -> break
       od;
       i = 0;
       round = (round + 1) % ROUNDS
     }
  od
}
