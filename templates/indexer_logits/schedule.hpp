// Shares out a ragged batch between workgroups, from its lengths and with no planning launch.
//
// All requests' tiles of keys form one line, of which each workgroup takes an equal part. Every
// wave works that out by itself, with a request in each lane.
#pragma once

namespace ws::indexer {

// Requests whose queries are in LDS together. Their tiles are numbered through from 0.
class Group {
 public:
  // Each lane gives `count` tiles of its request, which may be none, from tile `from` on.
  WS_DEVICE Group(u32 first_request, int length, int from, int count)
      : first_request_(first_request),
        members_(ws::ballot(count > 0)),
        length_(length),
        end_(prefix_sum(count)),
        offset_(from - (end_ - count)) {}

  struct Tile {
    bool exists;
    u32 request, member;  // The same request, in the batch and in the group.
    u32 index;            // In that request.
    int length;
  };

  WS_DEVICE int tiles() const { return read_lane(end_, kWaveLanes - 1); }

  WS_DEVICE Tile tile(int number) const {
    const u32 passed = count_lanes(end_ <= number), lane = passed % kWaveLanes;
    return {passed < kWaveLanes, first_request_ + lane,
            u32(count_bits(members_ & ((1ull << lane) - 1))),
            u32(read_lane(offset_, lane) + number), read_lane(length_, lane)};
  }

  template <class Body>
  WS_DEVICE void for_each_request(Body body) const {
    for (u64 rest = members_; rest; rest &= rest - 1) {
      body(first_request_ + count_bits(~rest & (rest - 1)));
    }
  }

 private:
  u32 first_request_;
  u64 members_;
  int length_, end_, offset_;
};

template <u32 kTileKeys, u32 kWorkgroups>
class Schedule {
 public:
  WS_DEVICE Schedule(const int* lengths, u32 requests, int width)
      : lengths_(lengths, 4 * requests),
        requests_(requests),
        width_(width),
        each_(ceil_div(requests, kWaveLanes)),
        first_four_(lengths_.load_words(4 * each_ * lane_index())) {}

  // Calls `body` for each group of at most `most` requests in this workgroup's part.
  template <class Body>
  WS_DEVICE void for_each_group(u32 workgroup, u32 most, Body body) const {
    // First a lane adds up a run of requests, to find the line's end and the run to start from.
    int length = first_four_.x, cost = cost_of(length);
    if (WS_UNLIKELY(each_ > 1)) {
      cost = cost_of(first_four_, each_);
      for (u32 done = 4; done < each_; done += 4) {
        cost += cost_of(lengths_.load_words(4 * (each_ * lane_index() + done)), each_ - done);
      }
    }
    int stop = prefix_sum(cost);
    const u64 total = u32(read_lane(stop, kWaveLanes - 1));
    const int begin = total * workgroup / kWorkgroups, end = total * (workgroup + 1) / kWorkgroups;
    if (begin == end) return;

    u32 first = 0;
    const auto move_to = [&](u32 request, int passed) {
      first = request, length = length_of(request + lane_index());
      stop = passed + prefix_sum(cost_of(length));
    };
    if (WS_UNLIKELY(each_ > 1)) {
      const u32 run = count_lanes(stop <= begin);
      move_to(run * each_, read_lane(stop - cost, run));
    }
    while (true) {
      const int tiles = tiles_of(length), start = stop - tiles, from = larger(begin - start, 0);
      const int count = larger(smaller(end - start, tiles) - from, 0);
      const u64 mine = ws::ballot(count > 0);
      for (u32 done = 0; done < count_bits(mine); done += most) {
        body(Group(first, length, from, count_earlier_lanes(mine) - done < most ? count : 0));
      }
      const int passed = read_lane(stop, kWaveLanes - 1);
      if (passed >= end) return;
      move_to(first + kWaveLanes, passed);
    }
  }

 private:
  WS_DEVICE int length_of(u32 request) const { return lengths_.load<int>(4 * request); }
  WS_DEVICE int tiles_of(int length) const {
    return ceil_div(smaller(larger(length, 0), width_), kTileKeys);
  }

  // For its queries' sake, even the shortest request counts as three tiles.
  WS_DEVICE int cost_of(int length) const { return length > 0 ? larger(tiles_of(length), 3) : 0; }

  // Of up to `count` requests.
  WS_DEVICE int cost_of(u32x4 lengths, u32 count) const {
    int cost = 0;
#pragma unroll
    for (u32 n = 0; n < 4; ++n) cost += cost_of(n < count ? int(lengths[n]) : 0);
    return cost;
  }

  Buffer lengths_;
  u32 requests_;
  int width_;
  u32 each_;          // How many requests make a lane's run.
  u32x4 first_four_;  // Lengths, from the start of this lane's run.
};

}  // namespace ws::indexer
