// The down projection: out = the weighted sum of h w2^T over each token's experts.
//
// A workgroup owns one panel of the output for one window, and its waves share out the window's M
// tiles. So the sum over experts stays in LDS, in fp32, and is formed in a fixed order. Where that
// would leave CUs idle, a few workgroups split the M tiles and merge their sums: down_output.hpp.
#pragma once

#include "../../_device/grid.hpp"
#include "down_wave.hpp"

namespace ws::moe {

template <Problem kProblem, Tiling kTiling>
struct Down {
  static constexpr u32 lds_bytes() {
    return sizeof(typename WindowAccumulators<kProblem, kTiling>::Shared);
  }

  const TileList* lists;
  u32 list_stride;  // In entries, the header included.
  u32 tokens, window_tokens;
  Weights w2;
  Routes routes;
  Intermediates<kProblem> h;
  u16* out;
  u32 windows, band, splits;
  u8* partials;   // [window][panel][split], with room for 16 more tokens in each window.
  u32* counters;  // [window][panel][wave]. Both are null without splits.

  // The grid is (XCDs x band, an XCD's panels x splits, bands). Neighbouring panels share cache
  // lines of the output, so they go to the same XCD. A *band* of windows runs together there, and
  // shares each panel's weights in L2.
  WS_DEVICE void run() const {
    constexpr u32 kXcdPanels = ceil_div(kPanels, kXcds);
    constexpr bool kMaySplit = !kProblem.batch_invariant;
    const DownPart part{.window = workgroup_z() * band + index_in_xcd(),
                        .panel = xcd_begin(kXcdPanels) + workgroup_y() % kXcdPanels,
                        .split = kMaySplit ? workgroup_y() / kXcdPanels : 0,
                        .splits = kMaySplit ? splits : 1};
    if (part.window >= windows) return;
    if (part.panel < kProblem.live_hidden() / kPanelColumns) {
      DownWave<kProblem, kTiling, Down>(*this, part).run();
    } else if (kProblem.hidden_pad > 0 && part.panel < kPanels && part.split == 0) {
      const u32 first = part.window * window_tokens;
      Output(out, part.panel, first, smaller(window_tokens, tokens - first)).write([](u32) {
        return f32x8{};
      });
    }
  }

  WS_DEVICE void write(const DownPart& part, u32 first_token, u32 count, auto octet_at) const {
    const Output output(out, part.panel, first_token, count);
    if (WS_LIKELY(part.splits == 1)) return output.write(octet_at);
    const u32 bytes = part.splits * Output::split_bytes(count);
    const u64 earlier_rows = first_token + part.window * kTileRows;
    const u8* own = partials + earlier_rows * part.splits * kProblem.hidden * sizeof(float);
    output.merge(octet_at, part, Buffer(own + part.panel * bytes, bytes),
                 counters + (part.window * kPanels + part.panel) * kTiling.waves);
  }

 private:
  using Output = DownOutput<kProblem, kTiling>;
  static constexpr u32 kPanels = kProblem.hidden / kPanelColumns;
};

}  // namespace ws::moe
