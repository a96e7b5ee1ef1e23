// The first launch. Its workgroups do three independent jobs: some write the route of each sorted
// row, some write a tile list (gate_up's, and one for each window), and the rest quantise x.
#pragma once

#include "../_device/loops.hpp"
#include "choice.hpp"
#include "problem.hpp"
#include "sorter.hpp"

namespace ws::moe {

template <Problem kProblem>
WS_DEVICE void write_routes(Sorter& sorter, const Choices& choices, Span span, Route* routes) {
  Choice<kProblem> choice(choices, span.begin + thread_index());
  sorter.lay_out(span, 1, 1, [](const Run&) {});
  for (u32 first = span.begin; first < span.end; first += kSortThreads) {
    if (first > span.begin) choice = Choice<kProblem>(choices, first + thread_index());
    const int row = sorter.place(first + thread_index() < span.end ? choice.id : kMostExperts);
    if (row >= 0) routes[row] = choice.route();
    if (first + thread_index() < span.end) {
      map_choice<kProblem>(routes, choices.count(), first + thread_index(), row, choice.route());
    }
  }
}

template <Problem kProblem>
WS_DEVICE void write_list(Sorter& sorter, Span span, u32 most_rows, TileList* list) {
  const Totals totals = sorter.lay_out(span, 1, most_rows, [&](const Run& run) {
    const u32 expert = smaller<u32>(run.expert, kProblem.experts - 1);  // Safe under a bad mask.
    const ListEntry entry{expert, run.span_first_row, run.span_rows, run.span_first_m_tile};
    for (u32 i = 0; i * most_rows < entry.rows; ++i) {
      list->entries()[entry.first_m_tile + i] = entry;
    }
  });
  if (thread_index() == 0) {
    *list = {totals.span_m_tiles, totals.bad_flags > 0 || totals.experts > kProblem.experts};
  }
}

// Each thread of workgroup `job` takes kOctets octets, and loads them all before it uses any.
template <Problem kProblem, int kOctets, u32 kThreads = kSortThreads, u32 kMostTokens = ~0u>
WS_DEVICE void quantize_x(const u8* x, u32 row_bytes, const u8* given_scales,
                          const Inputs<kProblem>& inputs, u32 tokens, u32 job) {
  constexpr u32 kRowOctets = kProblem.live_hidden() / 8;
  const auto octet = [&](int i) { return (job * kOctets + i) * kThreads + thread_index(); };
  const auto fetch = [&](u32 row, u32 column) {
    if constexpr (kProblem.takes_codes()) {
      return given_operand<kProblem>(x, row_bytes, given_scales, row, column);
    } else {
      return load<u32x4>(x + (row * row_bytes + 2 * column));
    }
  };
  if constexpr (kMostTokens > kManyTokens && requires { inputs.store_many(tokens, job, fetch); }) {
    if (WS_UNLIKELY(tokens > kManyTokens)) return inputs.store_many(tokens, job, fetch);
  }
  decltype(fetch(0, 0)) loaded[kOctets];
  unrolled<kOctets>([&](int i) {
    loaded[i] = fetch(smaller(octet(i) / kRowOctets, tokens - 1), octet(i) % kRowOctets * 8);
  });
  keep_order();
  unrolled<kOctets>([&](int i) {
    const u32 token = octet(i) / kRowOctets, column = octet(i) % kRowOctets * 8;
    const auto put = [&](auto operand) {
      if constexpr (kOctets > 1) {  // After a branch, the next octet would wait for these stores.
        inputs.store(inputs.locate(token, token < tokens), column, operand);
      } else if (token < tokens) {
        inputs.store(inputs.locate(token), column, operand);
      }
    };
    if constexpr (kProblem.takes_codes()) {
      put(loaded[i]);
    } else {
      put(as_operand<kProblem>(loaded[i]));
    }
  });
}

struct Jobs {
  u32 sorters, span;  // The workgroups that write routes, and the choices of each.
  u32 windows, window_tokens;
  u32 gate_up_rows, down_rows;  // The most in an M tile.
};

// Where the tile lists and the routes go.
struct SortOutputs {
  TileList* gate_up;
  TileList* down;
  u32 down_stride;  // From one window's list to the next, in entries.
  Route* routes;
};

template <Problem kProblem, int kOctets>
WS_DEVICE void prepare(const Choices& choices, const Jobs& jobs, const SortOutputs& out,
                       const u8* x, u32 x_row_bytes, const u8* given_scales, u8* codes,
                       u8* scales) {
  allow_next_launch();
  Sorter sorter(choices);

  const u32 job = workgroup_x(), lists = 1 + jobs.windows;
  if (job < jobs.sorters) {
    write_routes<kProblem>(sorter, choices, span_of(choices, job, jobs.span), out.routes);
  } else if (job == jobs.sorters) {
    write_list<kProblem>(sorter, {0, choices.count()}, jobs.gate_up_rows, out.gate_up);
  } else if (job < jobs.sorters + lists) {
    const u32 window = job - jobs.sorters - 1;
    write_list<kProblem>(sorter, span_of(choices, window, jobs.window_tokens * kProblem.top_k),
                         jobs.down_rows, out.down + window * out.down_stride);
  } else if constexpr (Inputs<kProblem>::kInScratch) {
    quantize_x<kProblem, kOctets>(x, x_row_bytes, given_scales, {codes, scales, choices.tokens},
                                  choices.tokens, job - jobs.sorters - lists);
  }
}

}  // namespace ws::moe
