// Runs a grid on all cores, repeatably.
//
// Resident workgroups run in parallel until each has ended or needs the others: it polls, or it is
// about to issue an atomic that `takes_a_turn`. Those atomics then run in workgroup order, so who
// arrives last, and what a poll sees, depend on the requested order and not on the host's threads.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <optional>
#include <thread>

#include "machine.h"

namespace sim {
namespace {

// Paused workgroups hold memory, so only this many start together unless they wait for more.
constexpr size_t kPausedWindow = 64;
constexpr int kIdleRoundsBeforeDeadlock = 1000;

class Dispatcher {
 public:
  explicit Dispatcher(Launch& launch) : launch_(launch), request_(launch.request) {}

  void run() {
    size_t window = can_pause() ? kPausedWindow : request_.resident_workgroups;
    int idle_rounds = 0;
    for (u32 next = 0; next < request_.workgroup_count || !resident_.empty();) {
      for (; next < request_.workgroup_count && resident_.size() < window; ++next)
        resident_.push_back({request_.workgroups ? request_.workgroups[next] : next});
      const u64 changes = launch_.changes;
      const size_t before = resident_.size();
      run_round();
      if (request_.cancelled) return;

      const bool idle = changes == launch_.changes && before == resident_.size();
      idle_rounds = idle ? idle_rounds + 1 : 0;
      if (idle) window = request_.resident_workgroups;
      if (idle_rounds == kIdleRoundsBeforeDeadlock) throw deadlock(next);
      for (auto& analysis : launch_.analyses) analysis->pause(false);
    }
    for (auto& analysis : launch_.analyses) analysis->pause(true);
    for (auto& group : spare_) group->add_counts_to_outcome();
  }

 private:
  struct Resident {
    u32 id;
    std::unique_ptr<Workgroup> group{};  // null before it starts and after it ends
    std::optional<Fault> fault{};
  };

  bool can_pause() const {
    return std::any_of(request_.program, request_.program + request_.program_size, takes_a_turn);
  }

  void run_round() {
    std::atomic<size_t> next{0};
    auto work = [&] {
      for (size_t i; !request_.cancelled && (i = next++) < resident_.size();) advance(resident_[i]);
    };
    std::vector<std::thread> threads;
    while (threads.size() + 1 < std::min<size_t>(request_.threads, resident_.size()))
      threads.emplace_back(work);
    work();
    for (auto& thread : threads) thread.join();

    for (Resident& resident : resident_)
      if (resident.fault) throw *resident.fault;
    if (request_.cancelled) return;
    auto ended = [](const Resident& resident) { return !resident.group; };
    resident_.erase(std::remove_if(resident_.begin(), resident_.end(), ended), resident_.end());
    for (Resident& resident : resident_) resident.group->run_atomics();
  }

  void advance(Resident& resident) {
    try {
      if (!resident.group) {
        resident.group = take_spare();
        resident.group->start(resident.id);
      }
      resident.group->run();
      if (!resident.group->is_done()) return;
      std::lock_guard lock(spare_mutex_);
      spare_.push_back(std::move(resident.group));
      return;
    } catch (const Fault& fault) {
      resident.fault = fault;
    } catch (const std::bad_alloc&) {
      resident.fault = Fault("memory", "the host is out of memory");
    }
    request_.cancelled = true;
  }

  std::unique_ptr<Workgroup> take_spare() {
    std::lock_guard lock(spare_mutex_);
    if (spare_.empty()) return std::make_unique<Workgroup>(launch_);
    auto group = std::move(spare_.back());
    spare_.pop_back();
    return group;
  }

  Fault deadlock(u32 started) const {
    Fault fault("deadlock",
                "all %zu resident workgroups wait on memory that nothing changes; "
                "%u more cannot start",
                resident_.size(), request_.workgroup_count - started);
    const Workgroup& group = *resident_.front().group;
    for (const Wave& w : group.waves)
      if (w.state == Wave::State::Polling || w.state == Wave::State::Ready)
        fault.site = {w.pc - 1, group.id, u32(w.id)};
    return fault;
  }

  Launch& launch_;
  Request& request_;
  std::vector<Resident> resident_;
  std::vector<std::unique_ptr<Workgroup>> spare_;
  std::mutex spare_mutex_;
};

void report(const Fault& fault, Outcome& outcome) {
  snprintf(outcome.fault_kind, sizeof outcome.fault_kind, "%s", fault.kind);
  memcpy(outcome.fault_message, fault.message, sizeof fault.message);
  outcome.fault_address = fault.address;
  outcome.sites[0] = fault.site;
  outcome.sites[1] = fault.other;
  outcome.site_count = fault.has_other ? 2 : 1;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void sim_run(Request* request, Outcome* outcome) {
  Launch launch{*request, *outcome};
  auto& analyses = launch.analyses;
  if (launch.checks(kCheckWait)) analyses.push_back(check_waits());
  if (request->checks & (kCheckHazard | kCheckExec)) analyses.push_back(check_hazards());
  if (request->checks & (kCheckWait | kCheckLdsRace)) analyses.push_back(check_lds_races());
  if (launch.checks(kCheckCoherence)) analyses.push_back(check_coherence(launch));
  analyses.push_back(count_cycles());
  analyses.push_back(count_traffic(launch));
  if (request->analysis) analyses.emplace_back(request->analysis);
  try {
    Dispatcher(launch).run();
  } catch (const Fault& fault) {
    report(fault, *outcome);
  }
}

}  // namespace sim
