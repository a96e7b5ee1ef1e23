// The barrier at which the workgroups of a split sweep learn that all of its partials are stored.
//
// Some may be unable to start until others end, since another kernel holds compute units. So when
// arrivals stall, a waiting member *dismisses* the earliest arrivals, as many as are missing. They
// end at once, and those who stay divide the whole merge between them. Where few mergers suffice,
// the earliest arrivals are *excused*: dismissed from the start.
//
// One counter in global memory has the further dismissals in its high half. Its low half counts the
// arrivals, and then the departures of those who stayed; the last departure leaves it zero.
#pragma once

namespace ws::attention {

// A workgroup is number `index` of those that merge the sweep, or has no part if `mergers` is zero.
struct alignas(4) MergeRole {
  u16 index, mergers;
};

// For one thread of each workgroup.
class SplitBarrier {
 public:
  WS_DEVICE SplitBarrier(u32* counter, u32 members, u32 excused = 0)
      : counter_(counter), members_(members), excused_(excused) {}

  WS_DEVICE void arrive() {
    ticket_ = release_and_add(counter_, 1);
    seen_ = acquire(counter_);
  }

  WS_DEVICE MergeRole wait() {
    ticket_ %= kDismissal;
    u32 stalled = 0;      // The polls since the counter last changed,
    bool arrived = true;  // and whether that was an arrival.
#pragma unroll 1
    while (arrivals() < members_ && stays()) {
      const u32 before = seen_;
      seen_ = acquire(counter_);
      if (seen_ != before) {
        stalled = 0, arrived = arrivals() != before % kDismissal;
      } else if (++stalled >= kLeastPolls) [[unlikely]] {
        // The more members, the less a needless dismissal costs the others, and the sooner it
        // comes. If one brings no arrival, other work has taken the room, and all give way.
        if (stalled >= kSpinLimit) dismiss(arrivals());
        else if (arrived && stalled * members_ >= kSpinLimit)
          dismiss(dismissed() + members_ - arrivals());
      }
    }
    return {u16(ticket_ - dismissed()), u16(stays() ? members_ - dismissed() : 0)};
  }

  // Atomics on one word serialise, so the merge's loads get kCycles to go first.
  template <int kCycles>
  WS_DEVICE void leave() const {
    if (!stays()) return;
    let_others_load<kCycles>();
    increment_or_reset(counter_,
                       seen_ / kDismissal * (kDismissal - 1) + 2 * members_ - 1 - excused_);
  }

 private:
  static constexpr u32 kDismissal = 1 << 16;
  static constexpr u32 kLeastPolls = 4, kSpinLimit = 256;  // Each is a trip to L2 or beyond.

  WS_DEVICE u32 arrivals() const { return seen_ % kDismissal; }
  WS_DEVICE u32 dismissed() const { return excused_ + seen_ / kDismissal; }

  // Only a dismissed member can find that the counter is already zero again.
  WS_DEVICE bool stays() const { return (ticket_ >= dismissed()) & (seen_ != 0); }

  // It fails if anyone has arrived meanwhile, so the number is final once all have.
  WS_DEVICE void dismiss(u32 total) const {
    compare_and_swap(counter_, seen_,
                     (smaller(total, arrivals()) - excused_) * kDismissal + arrivals());
  }

  u32* const counter_;
  const u32 members_, excused_;
  u32 ticket_ = 0;  // The members that arrived before this one.
  u32 seen_ = 0;    // The counter at the latest poll.
};

}  // namespace ws::attention
